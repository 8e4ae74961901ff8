"""What a prediction needs of each format that it writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from uavkernels.data.dataset import Category
from uavkernels.data.frames import Frame
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.source_index import SourceIndex


@dataclass(frozen=True)
class Destination:
    """Tells a writer where it writes, and for what.

    Attributes:
        folder: The output folder, which is locked, and may hold the results of earlier runs.
        index: The sources that have results there, with the names of their outputs.
        sources: The files of this run.
        classes: The model's classes, by class index.
        wanted: The indices of the classes that this run reports.
    """

    folder: Path
    index: SourceIndex
    sources: list[Path]
    classes: tuple[Category, ...]
    wanted: frozenset[int]


class Writer(ABC):
    """Writes results in one format, inside a `with` block, and keeps those of other sources.

    Making one changes nothing on the disk, and raises InputError if the folder does not suit it.

    Args:
        destination: The folder, the sources and the classes.
    """

    takes_weak_detections = False  # Whether it also gets those below the threshold.
    # Whether it gets a large raster's result in parts, as the scan goes. Otherwise it gets the
    # whole at the end, which takes memory for every detection.
    takes_parts = False

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:  # noqa: B027
        """Complete the files. This runs after an error or an interruption too."""

    def outputs(self) -> Iterable[Path]:
        """Return the files that it may overwrite, so that no input is among them."""
        return ()

    @abstractmethod
    def write(self, frame: Frame, result: Result) -> None:
        """Write one frame's result. A source's frames come together, and in order.

        Args:
            frame: A frame of one of the destination's sources.
            result: What was found in it or, with `takes_parts`, some more of that.

        Raises:
            InputError: This source does not suit the format. The run goes on with the next.
            OSError: The write failed. The run ends.
        """

    def end_frame(self, frame: Frame) -> None:  # noqa: B027
        """Complete a frame after its last `write`. A raster that is cut short gets no such call.

        Args:
            frame: The frame.

        Raises:
            InputError: As for `write`.
        """

    @abstractmethod
    def finish(self, source: Path, replaces: bool) -> None:
        """End a source, after the last of its frames that was written.

        Args:
            source: The file that the frames were from.
            replaces: Whether they take the place of its earlier results. If it was cut short,
                the earlier ones are the more complete, and stay.
        """
