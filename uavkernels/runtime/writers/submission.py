"""Writes a benchmark's result files, beside those of the images that earlier runs predicted."""

import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from uavkernels.data.frames import Frame
from uavkernels.data.sources import is_video
from uavkernels.errors import InputError
from uavkernels.files import blaming, partial_path, replacing
from uavkernels.metrics.submissions import SUBMISSIONS
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer


class SubmissionWriter(Writer):
    """Writes this run's submission in a hidden folder, and at the end joins it to the one there."""

    NAME: str
    takes_weak_detections = True  # A benchmark's score needs them.

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        for source in destination.sources:
            if is_video(source):
                raise InputError(f"{source} is a video, but a submission is of images")
        self._staging = partial_path(destination.folder)
        self._own = SUBMISSIONS[self.NAME](self._staging, destination.classes, destination.sources)
        self.folder = destination.folder / self._own.folder.name
        self._finished: set[str] = set()  # The stems of the images, which is what results name.
        self._refuse_namesakes()

    @abstractmethod
    def submitted(self) -> set[str]:
        """Return the stems of the images that have results in the folder."""

    @abstractmethod
    def join(self, staged: Path, stems: set[str]) -> None:
        """Put a staged folder's results for these images in the place of earlier ones."""

    def _refuse_namesakes(self) -> None:
        index, submitted = self.destination.index, self.submitted()
        others = {Path(e.name).stem: e.file for e in index.entries.values() if e.is_submitted}
        for source in self.destination.sources:
            is_taken = source.stem in submitted and source.stem in others
            if is_taken and not index[source].is_submitted:
                raise InputError(
                    f"{self.folder} has results for {others[source.stem]}, and a submission takes "
                    f"one image named {source.stem}; choose another folder for {source}"
                )

    def __enter__(self) -> Self:
        self._own.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            self.join(self._own.folder, self._finished)
        finally:
            shutil.rmtree(self._staging)

    def write(self, frame: Frame, result: Result) -> None:
        assert frame.path is not None
        if not frame.is_whole_file:
            raise InputError(f"{frame.path} has several pages, but a submission is of images")
        with blaming(self.folder):
            self._own.add(frame.path, result.to_arrays())

    def finish(self, source: Path, replaces: bool) -> None:
        if replaces:
            self._finished.add(source.stem)
            self.destination.index[source].is_submitted = True


class VisDroneWriter(SubmissionWriter):
    """Keeps a file for each image."""

    NAME = "visdrone"

    def submitted(self) -> set[str]:
        return {file.stem for file in self.folder.glob("*.txt")}

    def join(self, staged: Path, stems: set[str]) -> None:
        for file in staged.iterdir():
            if file.stem in stems:
                shutil.move(file, self.folder / file.name)


class DotaWriter(SubmissionWriter):
    """Keeps a file for each class, whose rows start with their image's stem."""

    NAME = "dota"

    def submitted(self) -> set[str]:
        return {stem for file in self.folder.glob("*.txt") for stem, _ in _rows(file)}

    def join(self, staged: Path, stems: set[str]) -> None:
        for name in {
            file.name for folder in (staged, self.folder) for file in folder.glob("*.txt")
        }:
            with replacing(self.folder / name) as file:
                file.writelines(row for stem, row in _rows(self.folder / name) if stem not in stems)
                file.writelines(row for stem, row in _rows(staged / name) if stem in stems)


def _rows(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.exists():
        with path.open("rb") as file:
            for row in file:
                yield os.fsdecode(row.partition(b" ")[0]), row.rstrip(b"\n") + b"\n"


SUBMISSION_WRITERS = {"visdrone": VisDroneWriter, "dota": DotaWriter}
