"""The base of the formats that give each tracked video or stream a file of its own."""

import shutil
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

from uavkernels.data.frames import Frame
from uavkernels.files import blaming, partial_path
from uavkernels.runtime.results import Result
from uavkernels.runtime.tracking.results import TrackedResult
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.pictures import for_this_source_alone


class PerClipWriter(Writer):
    """Writes straight to a source's file, so that it can be read meanwhile and outlasts a crash.

    Only where an earlier run's file exists does it write under a hidden name until the end.
    """

    ENDING: str  # What follows the source's name.

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._growing: Path | None = None

    @abstractmethod
    def start(self, path: Path) -> None:
        """Begin a source's file."""

    @abstractmethod
    def add(self, frame: Frame, result: TrackedResult) -> None:
        """Add a frame to it."""

    @abstractmethod
    def close(self) -> None:
        """Complete it."""

    def outputs(self) -> Iterator[Path]:
        return map(self._file, self.destination.sources)

    def write(self, frame: Frame, result: Result) -> None:
        assert frame.path is not None
        assert isinstance(result, TrackedResult)
        file = self._file(frame.path)
        with for_this_source_alone(frame.path, f"{self.ENDING} file"), blaming(file):
            if self._growing is None:
                file.parent.mkdir(parents=True, exist_ok=True)
                self._growing = partial_path(self.destination.folder) if file.exists() else file
                self.start(self._growing)
            self.add(frame, result)

    def finish(self, source: Path, replaces: bool) -> None:
        growing, file, self._growing = self._growing, self._file(source), None
        if growing is None:
            return
        try:
            with for_this_source_alone(source, f"{self.ENDING} file"), blaming(file):
                self.close()
                if replaces and growing != file:
                    shutil.move(growing, file)
        finally:
            if growing != file:
                growing.unlink(missing_ok=True)

    def _file(self, source: Path) -> Path:
        return self.destination.folder / f"{self.destination.index[source].name}{self.ENDING}"
