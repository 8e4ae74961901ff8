"""A text file that holds the rows of many sources, in which a run replaces only its own."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from uavkernels.files import append_whole, blaming, partial_path, replacing

_END_BYTES = 2**20


class RowFile(ABC):
    """Adds a new source's rows at once, and those of a source that has rows already at the end.

    So whenever a run is killed, each source has the rows of one run, and no earlier row is lost.
    The file is read once and written again at most once, however many sources there are.
    """

    HEADER = b""
    ROW_START: bytes  # How each of our rows begins.

    def __init__(self, path: Path) -> None:
        self.path = path
        self._staged, self._staged_size = partial_path(path.parent), 0
        self._earlier: set[str | None] = set()  # The sources that have rows.
        self._replaced: set[str | None] = set()

    @abstractmethod
    def source_of(self, row: bytes) -> str | None:
        """Return the file that a row is about, or None if it is no whole row of ours."""

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield a file's rows, with their line ends."""
        return iter(file)

    def open(self, only_adds: bool = False) -> None:
        """Learn which sources have rows, and drop half a row that a crash left at the end.

        A run that `only_adds` replaces no source's rows, so only the file's end is read.
        """
        with blaming(self.path), self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - _END_BYTES) if only_adds else 0)
            row = b"\n"
            for row in self.rows(file):
                self._earlier.add(self.source_of(row))
            is_ours = self.ROW_START.startswith(row[: len(self.ROW_START)])
            if not row.endswith(b"\n") and is_ours and self.source_of(row) is None:
                file.truncate(file.tell() - len(row))
            elif not row.endswith(b"\n"):
                file.write(b"\n")
        if self.path.stat().st_size == 0:
            append_whole(self.path, self.HEADER)

    def add(self, source: str, rows: bytes) -> None:
        """Add whole rows about a source."""
        with blaming(self.path):
            append_whole(self._staged if source in self._earlier else self.path, rows)

    def finish(self, source: str, replaces: bool) -> None:
        """Decide whether the rows just added take the place of the source's earlier ones."""
        if source not in self._earlier:
            return
        self._staged.touch()
        if replaces:
            self._replaced.add(source)
            self._staged_size = self._staged.stat().st_size
        else:
            os.truncate(self._staged, self._staged_size)

    def close(self) -> None:
        """Put the new rows in the place of those that they replace, whole or not at all."""
        try:
            if self._replaced:
                os.truncate(self._staged, self._staged_size)
                self._rewrite()
        finally:
            self._staged.unlink(missing_ok=True)

    def _rewrite(self) -> None:
        with replacing(self.path) as new:
            new.writelines(self._current_rows())

    def _current_rows(self) -> Iterator[bytes]:
        """Yield the rows that are not replaced, and then those that replace others."""
        with self.path.open("rb") as old:
            yield from (row for row in self.rows(old) if self.source_of(row) not in self._replaced)
        if self._replaced:
            with self._staged.open("rb") as staged:
                yield from staged
