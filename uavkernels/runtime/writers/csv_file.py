"""A CSV file whose first column names the source, and whose text stays text in a spreadsheet."""

import codecs
import csv
import io
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from uavkernels.errors import InputError
from uavkernels.files import printable, replacing
from uavkernels.runtime.writers.row_file import RowFile
from uavkernels.runtime.writers.source_index import SourceIndex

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


class CsvFile(RowFile):
    """Holds rows that may have some further columns, which are added once a run needs them.

    Args:
        path: The file.
        columns: Those that it always has.
        further: Those that may follow.
        needs_further: Whether this run fills them. If not, the file keeps the columns that it has.
        index: The folder's sources.

    Attributes:
        has_further: Whether the file will have the further columns.
    """

    ROW_START = b'"'

    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        further: Sequence[str],
        needs_further: bool,
        index: SourceIndex,
    ) -> None:
        super().__init__(path)
        stated = None
        if path.exists() and path.stat().st_size > 0:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                stated = file.readline().strip().replace('"', "").split(",")
            if stated not in ([*columns], [*columns, *further]):
                raise InputError(f"{path} has other columns than ours; choose another folder")
        self.has_further = needs_further or stated == [*columns, *further]
        self._columns = [*columns, *further] if self.has_further else [*columns]
        self._lacking = len(self._columns) - len(stated or self._columns)
        self._index = index
        self.HEADER = f"{','.join(self._columns)}\r\n".encode()

    def open(self, only_adds: bool = False) -> None:
        if self._lacking:
            with replacing(self.path) as new, self.path.open("rb") as old:
                old.readline()
                new.write(self.HEADER)
                ending = b',""' * self._lacking + b"\r\n"
                new.writelines(row.rstrip(b"\r\n") + ending for row in self.rows(old))
        super().open(only_adds)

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
        """Add rows about a source, without their further cells if the file has none."""
        text = io.StringIO()
        cells = (map(_to_cell, row[: len(self._columns)]) for row in rows)
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
        self.add(source, text.getvalue().encode())
