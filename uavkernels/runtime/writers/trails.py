"""Writes a video of each tracked source, with the identities and the paths that they took."""

from collections import deque
from pathlib import Path

import numpy as np

from uavkernels.data.boxes import centre
from uavkernels.data.drawing import Mark, draw_boxes
from uavkernels.data.frames import Frame
from uavkernels.data.own_files import TRAILS_ENDING
from uavkernels.data.video import VideoWriter
from uavkernels.runtime.tracking.results import TrackedResult
from uavkernels.runtime.writers.per_clip import PerClipWriter

TRAIL_SECONDS = 3.0
_LONGEST_STILL = 60.0  # Seconds. A longer break is cut short, as MP4 could not hold one of hours.


class Trails:
    """Remembers each track's last few seconds, fixed to the background as the camera moves."""

    def __init__(self) -> None:
        self._shift = np.zeros(2)  # Of the picture, since the first frame.
        self._points: dict[int, deque[tuple[float, np.ndarray]]] = {}  # With their seconds.

    def marks(self, result: TrackedResult) -> list[Mark]:
        """Take in the next frame's result, and return its boxes with their trails."""
        self._shift = self._shift + result.camera_shift
        for found, point in zip(result.detections, centre(result.xyxy) - self._shift, strict=True):
            self._points.setdefault(found.track_id, deque()).append((result.seconds, point))
        for points in self._points.values():
            while points and points[0][0] < result.seconds - TRAIL_SECONDS:
                points.popleft()
        self._points = {track_id: points for track_id, points in self._points.items() if points}

        marks = []
        for found in result.detections:
            trail = np.array([point for _, point in self._points[found.track_id]]) + self._shift
            # The line stops short of the object, which it would hide if that is a speck.
            is_outside = ((trail < found.box[:2]) | (trail > found.box[2:])).any(1)
            shown = trail[: np.flatnonzero(is_outside).max(initial=-1) + 1]
            marks.append(found.mark()._replace(trail=[(x, y) for x, y in shown.tolist()]))
        return marks


class TrailWriter(PerClipWriter):
    """Draws each result with its trails, into a video that plays while it grows."""

    ENDING = TRAILS_ENDING

    def start(self, path: Path) -> None:
        self._video, self._trails = VideoWriter(path, in_fragments=True), Trails()
        self._last_seconds = self._left_out = 0.0

    def add(self, frame: Frame, result: TrackedResult) -> None:
        self._left_out += max(0, frame.seconds - self._last_seconds - _LONGEST_STILL)
        self._last_seconds = frame.seconds
        picture = draw_boxes(frame.read(), self._trails.marks(result))
        self._video.write(picture, frame.seconds - self._left_out)

    def close(self) -> None:
        self._video.close()
