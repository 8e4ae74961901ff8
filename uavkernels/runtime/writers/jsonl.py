"""Writes `detections.jsonl`, with a line for each frame."""

import json
from collections import Counter
from pathlib import Path
from typing import Self

from uavkernels.data.frames import Frame
from uavkernels.data.own_files import DETECTIONS_FILE
from uavkernels.runtime.results import Result
from uavkernels.runtime.sections.parts import join_results
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.row_file import RowFile
from uavkernels.runtime.writers.source_index import SourceIndex


def _stated_source(line: bytes) -> str | None:
    try:
        source = json.loads(line)["source"]
    except (ValueError, KeyError, TypeError):
        return None
    return source if isinstance(source, str) else None


def _saved_fields(content: object) -> dict[str, object]:
    """Leave out the georeference, so that the default outputs do not tell where a photo is from."""
    return {name: value for name, value in vars(content).items() if name != "georeference"}


def count_lines(folder: Path) -> Counter[str]:
    """Count the lines that a folder's file has for each source, as the lines name them."""
    if not (folder / DETECTIONS_FILE).exists():
        return Counter()
    with (folder / DETECTIONS_FILE).open("rb") as file:
        return Counter(filter(None, map(_stated_source, file)))


class _Lines(RowFile):
    ROW_START = b'{"source": '

    def __init__(self, path: Path, index: SourceIndex) -> None:
        super().__init__(path)
        self._index = index

    def source_of(self, row: bytes) -> str | None:
        source = _stated_source(row)
        return None if source is None else self._index.file_of(source)


class JsonlWriter(Writer):
    """Writes each `Result` as one line of JSON, also that of a raster which is cut short."""

    FILE = DETECTIONS_FILE
    takes_parts = True

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._lines = _Lines(destination.folder / self.FILE, destination.index)
        self._parts: list[Result] = []  # Of the frame that is being written.

    def outputs(self) -> list[Path]:
        return [self._lines.path]

    def __enter__(self) -> Self:
        index, sources = self.destination.index, self.destination.sources
        self._lines.open(only_adds=all(map(index.is_live, sources)))
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()

    def write(self, frame: Frame, result: Result) -> None:
        self._parts.append(result)

    def end_frame(self, frame: Frame) -> None:
        self._add_parts(frame.path)

    def add_line(self, source: Path | None, content: object) -> None:
        """Write a dataclass or dict about a source. Its first field must be "source"."""
        line = json.dumps(content, default=_saved_fields) + "\n"
        self._lines.add(self.destination.index[source].file, line.encode())

    def finish(self, source: Path, replaces: bool) -> None:
        self._add_parts(source)
        self._lines.finish(self.destination.index[source].file, replaces)

    def _add_parts(self, source: Path | None) -> None:
        parts, self._parts = self._parts, []
        if parts:
            self.add_line(source, join_results(parts))
