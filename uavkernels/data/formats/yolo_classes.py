"""Finds the names of the classes that a YOLO label file numbers."""

from pathlib import Path
from typing import NamedTuple

from uavkernels.data.dataset import Category
from uavkernels.data.formats.index import FileIndex
from uavkernels.data.formats.labels import distinct
from uavkernels.data.formats.text import bad_line, read_head, read_lines
from uavkernels.data.formats.yolo_index import IndexFile
from uavkernels.data.names import folded
from uavkernels.errors import InputError

_TEXT_NAMES = {"classes.txt", "_classes.txt", "class_names.txt", "labels.txt", "names.txt"}


class _ClassList(NamedTuple):
    file: Path
    classes: tuple[Category, ...]


class ClassLists:
    """A data set's lists of classes. A label file goes by the nearest one above it."""

    def __init__(self, index: FileIndex, index_files: list[IndexFile]) -> None:
        self._index = index
        self._indexed = {
            own.file.parent: _numbered(own.file, own.names) for own in index_files if own.names
        }
        files = [file for file in index.texts[".txt"] if file.name.lower() in _TEXT_NAMES]
        files += [*index.texts[".names"], *index.texts[".labels"]]
        # Darknet's own folder has a .names file for each data set that it knows.
        named = [own.names_file for own in index_files if own.names_file]
        self._files: dict[tuple[str, ...], list[Path]] = {}
        for file in named or files:
            head = read_head(file)  # An image may be called labels.jpg.
            if head.text.strip() and len(head.numbers) < 5:
                self._files.setdefault(index.folder(file.parent).key, []).append(file)
        self._lists: dict[Path, _ClassList] = {}
        self._by_folder: dict[Path, tuple[Category, ...]] = {}

    def for_file(self, file: Path) -> tuple[Category, ...]:
        """Return the classes that a label file's numbers stand for, or none if nothing says."""
        if file.parent not in self._by_folder:
            self._by_folder[file.parent] = self._for_folder(file.parent)
        return self._by_folder[file.parent]

    def _for_folder(self, folder: Path) -> tuple[Category, ...]:
        key = self._index.folder(folder).key
        above = (self._files.get(key[:length]) for length in reversed(range(len(key) + 1)))
        nearest = next(filter(None, above), [])
        places = [place for place in (folder, *folder.parents) if place in self._indexed]
        if not places and self._index.root in self._indexed:  # It may name folders anywhere.
            places = [self._index.root]
        if places:
            # Users rename classes in data.yaml alone, but a name under two numbers is a conflict.
            indexed = self._indexed[places[0]]
            classes = indexed.classes
            for own in map(_numbered_by_line, nearest):
                _refuse_renumbering(indexed, own)
                # labelImg adds a new class to its own list alone.
                if own.classes[: len(classes)] == classes:
                    classes = distinct(own.file, own.classes)
            return classes

        files = nearest or [file for own in self._files.values() for file in own]
        lists = [*map(self._read, files), *([] if nearest else self._indexed.values())]
        # labelImg adds names as it meets them, so one list may be the start of another.
        longest = max(lists, key=lambda own: len(own.classes), default=None)
        if longest is None:
            return ()
        for other in lists:
            if other.classes != longest.classes[: len(other.classes)]:
                raise InputError(
                    f"both {longest.file} and {other.file} could name the classes of {folder}, "
                    "and they differ; keep one"
                )
        return longest.classes

    def _read(self, file: Path) -> _ClassList:
        if file not in self._lists:
            lines = list(read_lines(file))
            for place, (line, _) in enumerate(lines, start=1):
                if line != place:
                    problem = "it is blank, so the later classes' numbers are unclear; remove it"
                    raise bad_line(file, place, problem)
            self._lists[file] = _numbered(file, {line - 1: name for line, name in lines})
        return self._lists[file]


def _numbered(file: Path, names: dict[int, str]) -> _ClassList:
    return _ClassList(
        file, distinct(file, tuple(Category(*pair) for pair in sorted(names.items())))
    )


def _numbered_by_line(file: Path) -> _ClassList:
    names = (name for _, name in read_lines(file))
    return _ClassList(file, tuple(Category(*pair) for pair in enumerate(names)))


def _refuse_renumbering(first: _ClassList, second: _ClassList) -> None:
    """A list with more classes may be labelImg's, from before the labels were renumbered."""
    numbers = {folded(name): number for number, name in first.classes}
    if len(second.classes) > len(first.classes):
        return
    for number, name in second.classes:
        if numbers.get(folded(name), number) != number:
            raise InputError(
                f"{name!r} is class {numbers[folded(name)]} in {first.file}, but class {number} in "
                f"{second.file}; mend or remove one"
            )
