"""Writes `events.jsonl`, with a line when a track is confirmed, changes its class, or ends."""

from dataclasses import replace
from pathlib import Path

from uavkernels.data.frames import Frame
from uavkernels.data.own_files import EVENTS_FILE
from uavkernels.runtime.results import Result
from uavkernels.runtime.tracking.results import TrackedResult, TrackEvent
from uavkernels.runtime.writers.base import Destination
from uavkernels.runtime.writers.jsonl import JsonlWriter


class EventWriter(JsonlWriter):
    """Writes each event at once. The tracks that outlive their source end with its last frame."""

    FILE = EVENTS_FILE

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._endings: dict[int, TrackEvent] = {}  # For each living track, how it would end now.
        self._last: TrackedResult | None = None

    def write(self, frame: Frame, result: Result) -> None:
        assert isinstance(result, TrackedResult)
        self._last = result
        for found in result.detections:
            if (ending := self._endings.get(found.track_id)) is not None:
                ending = replace(ending, detection=found, last_seen=result.seconds)
                self._endings[found.track_id] = ending
        for event in result.events:
            self._add(frame.path, event)
            self._endings[event.detection.track_id] = replace(event, event="ended")
            if event.event == "ended":
                del self._endings[event.detection.track_id]

    def finish(self, source: Path, replaces: bool) -> None:
        endings, self._endings = self._endings, {}
        for ending in endings.values():
            self._add(source, ending)
        super().finish(source, replaces)

    def _add(self, source: Path | None, event: TrackEvent) -> None:
        assert self._last is not None
        found = event.detection
        line = {
            "source": self._last.source,
            "event": event.event,
            "track_id": found.track_id,
            "label": found.label,
            "frame": self._last.frame,
            "seconds": self._last.seconds,
            "time": self._last.time,
            "score": found.score,
            "box": found.box,
            "first_seen": round(event.first_seen, 6),
            "last_seen": round(event.last_seen, 6),
        }
        self.add_line(source, line)
