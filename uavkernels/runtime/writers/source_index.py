"""Remembers which files have results in an output folder, and what their outputs are called."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from uavkernels.data.names import folded
from uavkernels.data.own_files import SOURCES_FILE
from uavkernels.errors import InputError
from uavkernels.files import digest, printable, write_atomically
from uavkernels.runtime.header import VERSION_KEY, check_version

_FRAME_ENDING = re.compile(r"-frame\d+$")  # Of the stem of a video's frame in a data set.
_VERSION = 1
# A large file is known by so many pieces, of so many bytes, so that a run starts at once.
_SAMPLES, _SAMPLE_SIZE = 16, 2**14
_UNCOMPRESSED = {".bmp", ".tif", ".tiff"}  # Two of these may differ only between the pieces.
_MOST_READ_WHOLE = 2**28  # Of those. A larger one is a raster, and is known by more pieces.
_RASTER_SAMPLES = 2**12
_LONGEST_STEM = 200  # Bytes. File systems allow 255, and endings are added.
# Data sets' readers take such a file for a list of classes, or for a picture of ours.
_RESERVED_STEM = re.compile(r"^classes$|\.(boxes|heatmap|crops)$", re.IGNORECASE)


@dataclass
class Entry:
    """Describes one source."""

    file: str  # Its real path, by which it is known however a command names it.
    from_folder: str  # Its path from the output folder, in case both are moved or copied together.
    name: str  # The path that its pictures have in the folder, less their endings.
    content: str = ""  # The fingerprint of the file that was last seen at its path.
    # For each file that has been at its path, by fingerprint, what a data set calls that file.
    stems: dict[str, str] = field(default_factory=dict)
    spellings: list[str] = field(default_factory=list)  # What results call it; the newest last.
    frames: int = 0  # How many of its frames have results.
    classes: list[str] = field(default_factory=list)  # The names of those that were kept.
    is_submitted: bool = False  # Whether a submission has them, under the stem of its file.


def _fingerprint(path: Path) -> str:
    """Return a short text by which a file's content is known, or "" if it cannot be read."""
    try:
        size = path.stat().st_size
        is_uncompressed = path.suffix.lower() in _UNCOMPRESSED
        samples = _RASTER_SAMPLES if is_uncompressed else _SAMPLES
        if size <= (_MOST_READ_WHOLE if is_uncompressed else _SAMPLES * _SAMPLE_SIZE):
            return digest(path)
        pieces = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            for number in range(samples):
                file.seek(number * (size - _SAMPLE_SIZE) // (samples - 1))
                pieces.update(file.read(_SAMPLE_SIZE))
        return pieces.hexdigest()[:16]
    except OSError:
        return ""


class SourceIndex:
    """Gives each source names that no other source in the folder has, and keeps them."""

    def __init__(self, folder: Path) -> None:
        self._file, self._folder = folder / SOURCES_FILE, folder.resolve()
        self.entries: dict[str, Entry] = {}  # By file.
        self._by_spelling: dict[str, Entry] = {}
        self._of_this_run: dict[Path, Entry] = {}
        self._names: set[str] = set()
        self._stems: set[str] = set()
        self._copies: dict[str, int] = {}  # How many numbered forms of a stem have been tried.
        # The entries whose files are gone, by their content and suffix.
        self._missing: dict[tuple[str, str], list[Entry]] = {}
        self.is_new = not self._file.exists()
        if not self.is_new:
            self._load()

    def __getitem__(self, source: Path | None) -> Entry:
        """Return the entry of a source of this run."""
        assert source is not None
        return self._of_this_run[source]

    def is_live(self, source: Path | None) -> bool:
        """Return whether a source of this run is a stream or camera."""
        return self[source].file not in self.entries

    def file_of(self, spelling: str) -> str:
        """Return the file that stored results mean by a path."""
        entry = self._by_spelling.get(printable(spelling))
        return os.path.realpath(spelling) if entry is None else entry.file

    def add(self, source: Path, name: Path) -> Entry:
        """Enter a source of this run. Its outputs get this relative `name`, if that is free."""
        file, content = os.path.realpath(source), _fingerprint(source)
        entry = self.entries.get(file) or self._find_moved(source, content, name)
        if entry is None:
            entry = Entry(file, "", self._free_name(source, name))
        entry.file, entry.from_folder = file, os.path.relpath(file, self._folder)
        entry.content = content or entry.content
        if entry.content not in entry.stems:
            entry.stems[entry.content] = self._free_stem(entry.name)
        spelling = str(source)
        # From another working folder, the same relative path may have named another file.
        if self._by_spelling.get(printable(spelling), entry) is not entry:
            spelling = file
        # A file that has moved gives up its old path to the one that is there now.
        if (former := self._by_spelling.get(printable(spelling), entry)) is not entry:
            former.spellings = [other for other in former.spellings if other != spelling]
        entry.spellings = [*(other for other in entry.spellings if other != spelling), spelling]
        self._enter(entry)
        self._of_this_run[source] = entry
        return entry

    def add_live(self, source: Path, address: str) -> None:
        """Enter a stream or camera, for this run only, since no later run replaces its results.

        Its outputs are named by `source` and the time, and its results by the `address`.
        """
        stem = f"{source}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if not any(self._folder.glob(f"{name}.*")))
        self._of_this_run[source] = Entry(name, "", name, spellings=[address])

    def save(self) -> None:
        """Write the index, whole or not at all."""
        content = {VERSION_KEY: _VERSION, "sources": list(map(asdict, self.entries.values()))}
        write_atomically(self._file, json.dumps(content).encode())

    def _load(self) -> None:
        try:
            content = json.loads(self._file.read_bytes())
            check_version(self._file, content[VERSION_KEY], _VERSION)
            entries = [Entry(**fields) for fields in content["sources"]]
            files = {entry.file for entry in entries}
            for entry in entries:
                if (
                    entry.name.startswith("/")
                    or ".." in Path(entry.name).parts
                    or any("/" in stem for stem in entry.stems.values())
                ):
                    raise ValueError("a name leads out of the folder")
                beside = os.path.realpath(self._folder / entry.from_folder)
                if beside not in files and _has_come_along(entry, beside):
                    entry.file = beside
                if entry.content and not os.path.exists(entry.file):
                    key = entry.content, Path(entry.name).suffix
                    self._missing.setdefault(key, []).append(entry)
                self._enter(entry)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self._file} is damaged ({error}); choose another folder") from None

    def _enter(self, entry: Entry) -> None:
        self.entries[entry.file] = entry
        self._by_spelling |= {printable(spelling): entry for spelling in entry.spellings}
        self._names.add(entry.name)
        self._stems.update(map(folded, entry.stems.values()))

    def _find_moved(self, source: Path, content: str, wanted: Path) -> Entry | None:
        """Take out the entry of a file with this content that is no longer at its path."""
        candidates = self._missing.get((content, source.suffix))
        if not candidates:
            return None
        namesakes = (own for own in candidates if Path(own.name).name == source.name)
        entry = next(namesakes, candidates[0])
        candidates.remove(entry)
        del self.entries[entry.file]
        if Path(entry.name).name != source.name:
            entry.name, entry.is_submitted = self._free_name(source, wanted), False
        return entry

    def _free_name(self, source: Path, wanted: Path) -> str:
        return next(name for name in _names(source, wanted) if name not in self._names)

    def _free_stem(self, name: str) -> str:
        flat = re.sub(r"^\.|[/\\\x00-\x1f\ud800-\udfff]", "_", os.path.splitext(name)[0])
        plain = flat.encode()[-_LONGEST_STEM:].decode(errors="ignore").lstrip(".")
        if _FRAME_ENDING.search(folded(plain)) or _RESERVED_STEM.search(plain):
            plain += "_"
        stem = plain
        while folded(stem) in self._stems:
            self._copies[plain] = self._copies.get(plain, 1) + 1
            stem = f"{plain}-{self._copies[plain]}"
        return stem


def _has_come_along(entry: Entry, beside: str) -> bool:
    """Return whether a source was moved or copied to this path, together with the output folder."""
    if not os.path.exists(beside):
        return False
    return not os.path.exists(entry.file) or _fingerprint(Path(beside)) == entry.content


def _names(source: Path, wanted: Path) -> Iterator[str]:
    """Yield the wanted name, and then that of the file with more and more of its folders."""
    if ".." not in wanted.parts:
        yield str(wanted)
    parts = (source.parent.resolve() / source.name).parts[1:]
    for length in range(len(wanted.parts) + 1, len(parts) + 1):
        yield str(Path(*parts[-length:]))
    for number in itertools.count(2):
        yield f"{number}/{parts[-1]}"
