"""Adds the results of a run to a folder, through its writers."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from uavkernels.data.frames import Frame
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import locked
from uavkernels.interruption import Interruption
from uavkernels.runtime.results import Result
from uavkernels.runtime.sections.parts import Part, join_results
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.jsonl import count_lines
from uavkernels.runtime.writers.pictures import picture_name
from uavkernels.runtime.writers.source_index import SourceIndex

MakeWriter = Callable[[Destination], Writer]
Report = Callable[[Result | InputError], None]
Item = TypeVar("Item")


class End(NamedTuple):
    """Follows a source's frames."""

    source: Path
    error: InputError | None


def each_file_once(paths: Iterable[Path]) -> list[Path]:
    """Return the first path of each file, as through links one file may be listed twice."""
    by_file: dict[str, Path] = {}
    for path in paths:
        by_file.setdefault(os.path.realpath(path), path)
    return list(by_file.values())


def with_ends(
    sources: Iterable[Path], read: Callable[[Path], Iterable[Item]]
) -> Iterator[Item | End]:
    """Yield what `read` gives for each source and then its `End`, so an error costs no other."""
    for source in sources:
        try:
            yield from read(source)
        except InputError as error:
            yield End(source, error)
        else:
            yield End(source, None)


@contextmanager
def opened_index(out: Path) -> Iterator[SourceIndex]:
    """Make and lock an output folder, and give its index of sources."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, but out must be a folder for the results")
    with locked(out):
        yield _read_index(out)


def _read_index(out: Path) -> SourceIndex:
    """Read a folder's index. Results that have none are entered by what their lines say."""
    index = SourceIndex(out)
    for spelling, frames in count_lines(out).items() if index.is_new else ():
        source = Path(spelling)
        ends = [Path(*source.parts[start:]) for start in range(len(source.parts))]
        drawn = (
            end
            for end in ends
            if not end.is_absolute() and os.path.exists(out / picture_name(str(end)))
        )
        entry = index.add(source, next(drawn, Path(source.name)))
        entry.frames, entry.is_submitted = frames, True  # It may be, so a namesake is refused.
    return index


def _refuse_to_replace(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    by_target = {os.path.realpath(path): path for path in inputs}
    for output in outputs:
        if (source := by_target.get(os.path.realpath(output))) is not None:
            raise InputError(
                f"writing {output} would replace the input {source}; choose another out"
            )


def _warn_of_dropped_classes(destination: Destination) -> None:
    earlier = {name for path in destination.sources for name in destination.index[path].classes}
    dropped = [
        repr(category.name)
        for index, category in enumerate(destination.classes)
        if index not in destination.wanted and category.name in earlier
    ]
    if dropped:
        warnings.warn(
            f"this run leaves out {', '.join(dropped)}, and replaces its sources' earlier results "
            f"in {destination.folder}, which had them. Any labels in coco or yolo would then teach "
            "such objects as background. To keep them, name all the classes in one run",
            DataWarning,
            stacklevel=2,
        )


class Output:
    """Hands results to the writers, so that no signal falls in the middle of a write.

    Args:
        destination: The folder, with this run's sources entered in its index.
        formats: What makes each writer.
        report: Gets each frame's result once it is written, and each error that costs only one
            source. A large raster's result comes in parts.
        progress: Gets the share of the frame that is done, after each such part.

    Attributes:
        takes_weak_detections: Whether any writer wants those below the threshold.
    """

    def __init__(
        self,
        destination: Destination,
        formats: Sequence[MakeWriter],
        report: Report,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        writers = [make(destination) for make in formats]
        outputs = (file for writer in writers for file in writer.outputs())
        _refuse_to_replace(destination.sources, outputs)
        _warn_of_dropped_classes(destination)
        self.takes_weak_detections = any(writer.takes_weak_detections for writer in writers)
        self._index, self._wanted = destination.index, destination.wanted
        self._classes = [destination.classes[index].name for index in sorted(self._wanted)]
        self._writers, self._report, self._progress = writers, report, progress
        # Of the source that is being written:
        self._source: Path | None = None
        self._frames = 0
        self._is_complete = False
        self._refusing: list[Writer] = []  # The writers that it does not suit.
        self._done = 1.0  # The share of its latest frame that has been written.
        # For each writer that has been given some of that frame, the parts that it has yet to get.
        self._parts: dict[Writer, list[Result]] = {}

    def write_all(
        self, results: Iterable[Part | tuple[Frame, Result] | InputError | End], threshold: float
    ) -> None:
        """Write each source's frames, with the detections that reach the threshold.

        An error among them is the last of its source that counts.
        """
        interruption, closing = Interruption(), ExitStack()
        error: InputError | None = None
        try:
            with interruption.held_back():
                self._index.save()  # Before any output, so that none is ever without its entry.
                closing.callback(self._index.save)
                for writer in self._writers:
                    closing.enter_context(writer)
                closing.callback(self._stop)
            for item in results:
                with interruption.held_back():
                    if isinstance(item, End):
                        self._end(End(item.source, error or item.error))
                        error = None
                    elif isinstance(item, InputError):
                        error = error or item
                    elif error is None:
                        self._write(Part(*item), threshold)
        finally:
            with interruption.held_back():
                closing.close()

    def _write(self, part: Part, threshold: float) -> None:
        frame, result, is_last = part.frame, part.result, part.done == 1
        self._source = frame.path
        wanted = [found for found in result.detections if found.class_index in self._wanted]
        weak = replace(result, source=self._index[frame.path].spellings[-1], detections=wanted)
        strong = replace(weak, detections=[d for d in wanted if d.score >= threshold])
        for writer in self._writers:
            if writer in self._refusing:
                continue
            try:
                self._hand_over(
                    writer, frame, weak if writer.takes_weak_detections else strong, is_last
                )
            except InputError as error:
                self._refusing.append(writer)
                self._report(error)
        self._frames += is_last
        self._is_complete, self._done = is_last and frame.is_whole_file, part.done
        self._report(strong)
        if self._progress is not None:
            self._progress(part.done)

    def _hand_over(self, writer: Writer, frame: Frame, result: Result, is_last: bool) -> None:
        """Write a part, or keep it for the end. An empty one is written only if all are empty."""
        parts = self._parts.get(writer)
        if result.detections or (is_last and parts is None):
            parts = self._parts.setdefault(writer, [])
            if writer.takes_parts:
                writer.write(frame, result)
            else:
                parts.append(result)
        if is_last:
            if kept := self._parts.pop(writer):
                writer.write(frame, join_results(kept))
            writer.end_frame(frame)

    def _end(self, end: End) -> None:
        earlier = self._index[end.source].frames
        # A damaged file's results replace earlier ones only if no frame is lost by that.
        replaces = end.error is None or self._frames >= earlier
        if end.error is not None:
            self._report(end.error)
        if not replaces:
            message = f"the earlier results of {end.source} are kept, as they have more frames"
            warnings.warn(message, DataWarning, stacklevel=2)
        self._finish(replaces)

    def _stop(self) -> None:
        """End the source that is being written, if the run is interrupted in the middle of one."""
        source, is_complete = self._source, self._is_complete
        keeps_earlier = source is not None and not is_complete and self._index[source].frames > 0
        self._finish(is_complete)
        if keeps_earlier:
            message = f"the earlier results of {source} are kept, as this run did not finish it"
            warnings.warn(message, DataWarning, stacklevel=2)

    def _finish(self, replaces: bool) -> None:
        source, frames, refusing = self._source, self._frames, self._refusing
        self._source, self._frames, self._is_complete, self._refusing = None, 0, False, []
        done, self._done, self._parts = self._done, 1.0, {}
        if source is None:
            return
        entry = self._index[source]
        if done < 1 and entry.frames == 0:
            message = f"only the first {math.floor(100 * done)}% of {source} has results"
            warnings.warn(message, DataWarning, stacklevel=2)
        entry.frames = frames if replaces else max(frames, entry.frames)
        if replaces or not entry.classes:
            entry.classes = self._classes
        with ExitStack() as each:  # Every writer is told, even if one of them fails.
            for writer in self._writers:
                each.callback(self._finish_in, writer, source, replaces and writer not in refusing)

    def _finish_in(self, writer: Writer, source: Path, replaces: bool) -> None:
        try:
            writer.finish(source, replaces)
        except InputError as error:
            self._report(error)
