"""What a tracker reports for one frame."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from uavkernels.data.drawing import Mark
from uavkernels.runtime.results import Detection, Result

if TYPE_CHECKING:
    import supervision

EventKind = Literal["confirmed", "relabelled", "ended"]


@dataclass(frozen=True)
class TrackedDetection(Detection):
    """Describes one sighting of a tracked object. Its class is the track's, over its life so far.

    Attributes:
        label: The name of its class.
        category_id: Its class's id in the annotations that the model was trained on.
        score: The model's confidence in this frame, which may lie below the threshold.
        box: Its corners x0, y0, x1, y1, in the upright picture's pixels.
        class_index: Its class's place in `Detector.class_names`.
        track_id: The object's identity. Those of each video or stream count from 1.
        confirmed: Whether the track has raised its alert.
    """

    track_id: int
    confirmed: bool

    def mark(self) -> Mark:
        """Return how it is drawn: with its identity, in a colour of its own once confirmed."""
        mark = Mark(self.box, self.label, self.category_id, self.track_id, f"#{self.track_id}")
        return mark if self.confirmed else mark._replace(colour=(200, 200, 200))


@dataclass(frozen=True)
class TrackEvent:
    """Says that a track was confirmed, was found to be of another class, or has ended.

    Attributes:
        event: "confirmed", "relabelled" or "ended". Only a confirmed track has the other two.
        detection: The track's last sighting.
        first_seen: The seconds at which it was first seen.
        last_seen: The seconds of its last sighting.
    """

    event: EventKind
    detection: TrackedDetection
    first_seen: float
    last_seen: float


@dataclass(frozen=True)
class TrackedResult(Result):
    """Holds the tracked objects that were seen in one frame.

    Attributes:
        source: The file's path, a stream's URL without its secrets, or None for pictures in memory.
        frame: The frame's number, from 0. Frames that a live source dropped leave gaps.
        seconds: The frame's time since its video or stream began.
        width: The upright picture's width in pixels.
        height: Its height.
        detections: The objects, by falling score.
        place: As for any result.
        georeference: None, as tracks are not placed on the map.
        events: What became of the tracks in this frame.
        camera_shift: How many pixels the background has moved right and down since the last frame.
        time: For a live source, the clock's time in UTC as ISO 8601 text. Otherwise it is None.
    """

    detections: list[TrackedDetection]  # type: ignore[assignment]
    _: KW_ONLY
    events: list[TrackEvent]
    camera_shift: tuple[float, float]
    time: str | None = None

    @property
    def track_id(self) -> np.ndarray:
        """Return each box's identity, as integers (N,)."""
        return np.array([found.track_id for found in self.detections], int)

    def to_supervision(self) -> "supervision.Detections":
        """Convert the result for the `supervision` package, which must be installed.

        Returns:
            Its `Detections` as for any result, with the identities as `tracker_id`.
        """
        return replace(super().to_supervision(), tracker_id=self.track_id)
