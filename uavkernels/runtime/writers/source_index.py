"""Remembers which files have results in an output folder, and what their outputs are called."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from uavkernels.data.names import folded
from uavkernels.errors import InputError
from uavkernels.files import printable, write_atomically
from uavkernels.runtime.header import VERSION_KEY, check_version

INDEX_FILE = ".uavkernels-sources.json"
FRAME_ENDING = re.compile(r"-frame\d+$")  # Of the stem of a video's frame in a data set.
_VERSION = 1
_LONGEST_STEM = 200  # Bytes. File systems allow 255, and endings are added.
# Data sets' readers take such a file for a list of classes, or for a picture of ours.
_RESERVED_STEM = re.compile(r"^classes$|\.(boxes|heatmap)$", re.IGNORECASE)


@dataclass
class Entry:
    """Describes one source."""

    file: str  # Its absolute path, by which it is known however a command names it.
    from_folder: str  # Its path from the output folder, in case both are moved together.
    name: str  # The path that its pictures have in the folder, less their endings.
    stem: str  # What a data set calls it, where all images lie side by side.
    spellings: list[str] = field(default_factory=list)  # What results call it; the newest last.
    frames: int = 0  # How many of its frames have results.
    is_submitted: bool = False  # Whether a submission has them, under the stem of its file.


def _absolute(path: Path) -> str:
    """Follow links to folders. A link to a file stays a source of its own, with its own name."""
    return os.path.join(os.path.realpath(path.parent), path.name)


class SourceIndex:
    """Gives each source names that no other source in the folder has, and keeps them."""

    def __init__(self, folder: Path) -> None:
        self._file, self._folder = folder / INDEX_FILE, folder.resolve()
        self.entries: dict[str, Entry] = {}  # By file.
        self._by_spelling: dict[str, Entry] = {}
        self._of_this_run: dict[Path, Entry] = {}
        self._names: set[str] = set()
        self._stems: set[str] = set()
        self._copies: dict[str, int] = {}  # How many numbered forms of a stem have been tried.
        self.is_new = not self._file.exists()
        if not self.is_new:
            self._load()

    def __getitem__(self, source: Path | None) -> Entry:
        """Return the entry of a source of this run."""
        assert source is not None
        return self._of_this_run[source]

    def file_of(self, spelling: str) -> str:
        """Return the file that stored results mean by a path."""
        entry = self._by_spelling.get(printable(spelling))
        return _absolute(Path(spelling)) if entry is None else entry.file

    def add(self, source: Path, name: Path) -> Entry:
        """Enter a source of this run. Its outputs get this relative `name`, if that is free."""
        file = _absolute(source)
        entry = self.entries.get(file) or self._new_entry(file, name)
        spelling = str(source)
        # From another working folder, the same relative path may have named another file.
        if self._by_spelling.get(printable(spelling), entry) is not entry:
            spelling = file
        entry.spellings = [*(other for other in entry.spellings if other != spelling), spelling]
        self._enter(entry)
        self._of_this_run[source] = entry
        return entry

    def save(self) -> None:
        """Write the index, whole or not at all."""
        content = {VERSION_KEY: _VERSION, "sources": list(map(asdict, self.entries.values()))}
        write_atomically(self._file, json.dumps(content).encode())

    def _load(self) -> None:
        try:
            content = json.loads(self._file.read_bytes())
            check_version(self._file, content[VERSION_KEY], _VERSION)
            for entry in (Entry(**fields) for fields in content["sources"]):
                if (
                    entry.name.startswith("/")
                    or ".." in Path(entry.name).parts
                    or "/" in entry.stem
                ):
                    raise ValueError("a name leads out of the folder")
                moved = os.path.normpath(self._folder / entry.from_folder)
                if not os.path.lexists(entry.file) and os.path.lexists(moved):
                    entry.file = moved
                self._enter(entry)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self._file} is damaged ({error}); choose another folder") from None

    def _enter(self, entry: Entry) -> None:
        self.entries[entry.file] = entry
        self._by_spelling |= {printable(spelling): entry for spelling in entry.spellings}
        self._names.add(entry.name)
        self._stems.add(folded(entry.stem))

    def _new_entry(self, file: str, wanted: Path) -> Entry:
        name = next(name for name in _names(file, wanted) if name not in self._names)
        return Entry(file, os.path.relpath(file, self._folder), name, self._free_stem(name))

    def _free_stem(self, name: str) -> str:
        flat = re.sub(r"^\.|[/\\\x00-\x1f\ud800-\udfff]", "_", os.path.splitext(name)[0])
        plain = flat.encode()[-_LONGEST_STEM:].decode(errors="ignore").lstrip(".")
        if FRAME_ENDING.search(folded(plain)) or _RESERVED_STEM.search(plain):
            plain += "_"
        stem = plain
        while folded(stem) in self._stems:
            self._copies[plain] = self._copies.get(plain, 1) + 1
            stem = f"{plain}-{self._copies[plain]}"
        return stem


def _names(file: str, wanted: Path) -> Iterator[str]:
    """Yield the wanted name, and then that of the file with more and more of its folders."""
    if ".." not in wanted.parts:
        yield str(wanted)
    parts = Path(file).parts[1:]
    for length in range(len(wanted.parts) + 1, len(parts) + 1):
        yield str(Path(*parts[-length:]))
    for number in itertools.count(2):
        yield f"{number}/{parts[-1]}"
