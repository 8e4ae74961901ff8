"""Writes a MOTChallenge file for each tracked video or stream."""

from pathlib import Path

from uavkernels.data.frames import Frame
from uavkernels.data.own_files import MOT_ENDING
from uavkernels.files import append_whole
from uavkernels.runtime.tracking.results import TrackedResult
from uavkernels.runtime.writers.per_clip import PerClipWriter


class MotWriter(PerClipWriter):
    """Writes a row for each sighting. In this format, frames and pixels count from 1."""

    ENDING = MOT_ENDING

    def start(self, path: Path) -> None:
        self._path = path

    def add(self, frame: Frame, result: TrackedResult) -> None:
        rows = []
        for found in result.detections:
            x0, y0, x1, y1 = found.box
            box = f"{x0 + 1:.2f},{y0 + 1:.2f},{x1 - x0:.2f},{y1 - y0:.2f}"
            rows.append(f"{result.frame + 1},{found.track_id},{box},{found.score:.4f},-1,-1,-1\n")
        append_whole(self._path, "".join(rows).encode())

    def close(self) -> None:
        """Each frame's rows were whole as soon as they were written."""
