"""Writes `detections.csv`, with a row for each box, and `counts.csv`."""

import codecs
import csv
import io
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from uavkernels.data.frames import Frame
from uavkernels.errors import InputError
from uavkernels.files import printable, replacing
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.row_file import RowFile
from uavkernels.runtime.writers.source_index import SourceIndex

DETECTIONS_FILE, COUNTS_FILE = "detections.csv", "counts.csv"
_FRAME_COLUMNS = ("source", "frame", "seconds")
_BOX_COLUMNS = ("label", "class_index", "category_id", "score", "x0", "y0", "x1", "y1")
# A spreadsheet runs text that starts so as a formula. An apostrophe before it prevents that. One
# that splits on semicolons or tabs does not see our quotes, so a cell may also start inside a name.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_NEEDS_APOSTROPHE = re.compile(
    _CELL_START + r"""(?='|[\s"]*[-=+@\uff0b\uff0d\uff1d\uff20])|^(?=[\t\r\n])"""
)
_ADDED_APOSTROPHE = re.compile(_CELL_START + "'")


def _to_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return printable(_NEEDS_APOSTROPHE.sub("'", value))


class _Table(RowFile):
    ROW_START = b'"'

    def __init__(self, path: Path, columns: Sequence[str], index: SourceIndex) -> None:
        super().__init__(path)
        self._columns, self._index = columns, index
        self.HEADER = f"{','.join(columns)}\r\n".encode()
        if path.exists() and path.stat().st_size > 0:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if file.readline().strip().replace('"', "").split(",") != list(columns):
                    raise InputError(f"{path} has other columns than ours; choose another folder")

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield whole rows, though a quoted name may have line breaks in it."""
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0:
                yield b"".join(lines)
                lines = []
        if lines:
            yield b"".join(lines)

    def source_of(self, row: bytes) -> str | None:
        try:
            cells = next(csv.reader([row.decode(errors="replace")]))
        except csv.Error:
            return None
        if len(cells) != len(self._columns) or cells[1:] == list(self._columns[1:]):
            return None
        return self._index.file_of(_ADDED_APOSTROPHE.sub("", cells[0]))

    def close(self) -> None:
        """Mark the file as UTF-8 for Excel, unless it is all ASCII: the mark trips scripts."""
        super().close()
        with self.path.open("rb") as old:
            start = len(codecs.BOM_UTF8) if old.readline().startswith(codecs.BOM_UTF8) else 0
            mark = b"" if all(map(bytes.isascii, old)) else codecs.BOM_UTF8
            if len(mark) != start:
                old.seek(start)
                with replacing(self.path) as new:
                    new.write(mark)
                    shutil.copyfileobj(old, new)

    def add_values(self, source: str, rows: Iterable[Sequence[object]]) -> None:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_to_cell, row) for row in rows)
        self.add(source, text.getvalue().encode())


class CsvWriter(Writer):
    """Writes each box, and how many objects of each class each frame has, even if none."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        folder, index = destination.folder, destination.index
        self._boxes = _Table(folder / DETECTIONS_FILE, (*_FRAME_COLUMNS, *_BOX_COLUMNS), index)
        self._counts = _Table(folder / COUNTS_FILE, (*_FRAME_COLUMNS, "label", "count"), index)

    def outputs(self) -> list[Path]:
        return [self._boxes.path, self._counts.path]

    def __enter__(self) -> Self:
        self._boxes.open()
        self._counts.open()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._boxes.close()
        finally:
            self._counts.close()

    def write(self, frame: Frame, result: Result) -> None:
        file, classes = self.destination.index[frame.path].file, self.destination.classes
        where = result.source, result.frame, result.seconds
        rows = []
        for found in result.detections:
            numbers = round(found.score, 6), *(round(side, 2) for side in found.box)
            rows.append((*where, found.label, found.class_index, found.category_id, *numbers))
        self._boxes.add_values(file, rows)
        counts = Counter(found.class_index for found in result.detections)
        wanted = sorted(self.destination.wanted)
        self._counts.add_values(file, ((*where, classes[i].name, counts[i]) for i in wanted))

    def finish(self, source: Path, replaces: bool) -> None:
        for table in (self._boxes, self._counts):
            table.finish(self.destination.index[source].file, replaces)
