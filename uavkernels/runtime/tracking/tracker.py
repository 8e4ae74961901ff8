"""Tracks the objects of one video or stream, a frame at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from uavkernels.data.clips import Clip
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import Frame
from uavkernels.data.sources import Source, is_single_image, read_frames
from uavkernels.errors import InputError
from uavkernels.runtime.tracking.association import Association
from uavkernels.runtime.tracking.camera import CameraMotion
from uavkernels.runtime.tracking.looks import Looks
from uavkernels.runtime.tracking.results import TrackedResult, TrackEvent
from uavkernels.runtime.tracking.views import look

if TYPE_CHECKING:
    from uavkernels.runtime.detector import Detector

SWEEP = 0.5  # Seconds. With the time to confirm a track, a new target raises its alert within one.


class Tracker:
    """Follows objects through frames that you give it one by one. `Detector.track` uses one.

    Args:
        detector: What finds the objects.
        threshold: The score from which a single detection would be believed. A track starts and
            goes on with lower ones. By default it is the one saved with the model.
        sweep: The seconds within which every part of the picture is looked at, and so a new
            object is seen. With 0, every frame is scanned whole.
        classes: The names of the classes to report. Objects of the others are still followed, so
            that none is reported for the few frames in which it looks like one of these.
    """

    def __init__(
        self,
        detector: "Detector",
        threshold: float | None = None,
        *,
        sweep: float = SWEEP,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not 0 <= sweep < math.inf:
            raise InputError(f"sweep must be 0 seconds or more, not {sweep}")
        self._detector, self._sweep = detector, sweep
        self._wanted = detector.class_indices(classes)
        self._association = Association(detector.classes, detector.checked_threshold(threshold))
        self._camera = CameraMotion()
        self._looks: Looks | None = None
        self._count, self._seconds = 0, -math.inf
        self._announced: set[int] = set()  # The living tracks whose alerts were reported.

    def update(self, image: Source, seconds: float) -> TrackedResult:
        """Track in the next frame.

        Args:
            image: One picture, in any form that `Detector.predict` takes.
            seconds: When it was taken, by any clock. It must be later than the last frame.

        Returns:
            The tracked objects that were seen in it, and its events.
        """
        if not is_single_image(image):
            raise InputError("update takes one picture; Detector.track takes a video or a series")
        frame = next(read_frames(image))
        return self._update(replace(frame, number=self._count, seconds=seconds))

    def follow(self, clip: Clip) -> Iterator[tuple[Frame, TrackedResult]]:
        """Track through a clip.

        Args:
            clip: The frames, with their times.

        Yields:
            Each frame with its result.
        """
        for frame in clip.frames:
            yield frame, self._update(frame, clip.address)

    def _update(self, frame: Frame, address: str | None = None) -> TrackedResult:
        if not self._seconds < frame.seconds < math.inf:
            raise InputError(
                f"each frame's seconds must be above the last one's, but {frame.seconds} "
                f"follows {self._seconds}"
            )
        step, shift = frame.seconds - self._seconds, self._camera.shift(frame)
        self._count, self._seconds = self._count + 1, frame.seconds
        self._association.advance(frame.seconds, shift)
        sightings, events = self._association.assign(self._find(frame, step))
        return TrackedResult(
            address or (None if frame.path is None else str(frame.path)),
            frame.number,
            round(frame.seconds, 6),
            *frame.size,
            [found for found in sightings if found.class_index in self._wanted],
            self._count - 1 if frame.path is None else 0,
            events=list(self._reported(events)),
            camera_shift=tuple((shift.round(1) + 0.0).tolist()),
            time=datetime.now(UTC).isoformat(timespec="milliseconds") if address else None,
        )

    def _find(self, frame: Frame, step: float) -> DetectionArrays:
        detector, lowest = self._detector, self._association.lowest_score
        if self._looks is None or self._looks.picture != frame.size:
            self._looks, step = Looks(frame.size, detector.inference, self._sweep), math.inf
        views = self._looks.choose([track.motion for track in self._association.tracks], step)
        if views is None:
            (found,) = detector.find([frame], lowest)
            return found
        return look(frame, views, detector.runner, lowest, detector.batch_size)

    def _reported(self, events: list[TrackEvent]) -> Iterator[TrackEvent]:
        """Yield the events of each track, from when it is confirmed as a wanted class."""
        for event in events:
            track_id = event.detection.track_id
            if track_id in self._announced:
                if event.event == "ended":
                    self._announced.remove(track_id)
                yield event
            elif event.detection.class_index in self._wanted:
                self._announced.add(track_id)
                yield replace(event, event="confirmed")
