"""Finds a data set's folders and pairs its files, whatever their letter case."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from uavkernels.data.images import SUFFIXES
from uavkernels.data.names import folded
from uavkernels.data.own_files import is_our_picture
from uavkernels.errors import InputError
from uavkernels.files import walk_files

WHOLE_SET = "all"
SPLIT_WORD = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing|-dev|-challenge)?)(?![a-z])"
)
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val"}
_SPELLINGS |= {"testing": "test", "test-dev": "test"}


def split_kind(name: str) -> str | None:
    """Train for `training`, `train2017` or `train_set`, and so on."""
    word = SPLIT_WORD.search(name.lower())
    return _SPELLINGS.get(word[0], word[0]) if word else None


def entries(folder: Path | None) -> list[Path]:
    """What a folder holds directly, less hidden files."""
    if folder is None or not folder.is_dir():
        return []
    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=str)


def child(folder: Path | None, *names: str) -> Path | None:
    """The first of these names that the folder holds."""
    if folder is None:
        return None
    for name in names:
        if (folder / name).exists():
            return folder / name
    held = {folded(path.name): path for path in entries(folder)}
    return next((held[folded(name)] for name in names if folded(name) in held), None)


def files_in(folder: Path, suffixes: Container[str]) -> Iterator[Path]:
    """At any depth, less the pictures that we drew there."""
    return (path for path in walk_files(folder, suffixes) if not is_our_picture(path))


def holds(folder: Path | None, suffix: str) -> bool:
    return folder is not None and any(walk_files(folder, {suffix}))


def folders_near(root: Path, depth: int = 2) -> Iterator[Path]:
    """The root and the folders below it: an unpacked archive often adds a level."""
    if root.is_dir():
        yield root
        for path in entries(root) if depth else []:
            yield from folders_near(path, depth - 1)


def split_name(folder: Path, root: Path) -> str:
    """As in `valid`, `VisDrone2019-DET-test-dev` or `train/part`."""
    below = folder.relative_to(root).parts
    for name in map(str.lower, [*reversed(below), *([] if below else [root.resolve().name])]):
        if (word := SPLIT_WORD.search(name)) and word.end() == len(name):
            return word[0]
    return below[-1] if below else WHOLE_SET


def stem_in(folder: Path, path: Path) -> str:
    return str(path).removeprefix(f"{folder}/").removesuffix(path.suffix)


class FilesByStem:
    """The files in and below a folder, found by their path or bare name, less the suffix."""

    def __init__(self, folder: Path, suffixes: Iterable[str]) -> None:
        self.folder, self.paths = folder, list(files_in(folder, set(suffixes)))
        self._exact, self._loose, self._bare = (defaultdict[str, list[Path]](list) for _ in "123")
        for path in self.paths:
            stem = stem_in(folder, path)
            self._exact[stem].append(path)
            self._loose[folded(stem)].append(path)
            self._bare[folded(path.stem)].append(path)

    def find(self, stem: str, anywhere: bool = True) -> Path | None:
        found = self._exact.get(stem) or self._loose.get(folded(stem))
        if anywhere and not found:
            found = self._bare.get(folded(stem.rpartition("/")[2]))
        if found and len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} could be {stem}; rename one")
        return found[0] if found else None


def pair_with_images(
    files: Iterable[Path], labels: Path, images: Path
) -> tuple[list[tuple[Path, Path, str]], list[Path]]:
    """Each label file with its image and its id, and the images that have none."""
    index = FilesByStem(images, SUFFIXES)
    pairs: dict[Path, tuple[Path, Path, str]] = {}
    for file in files:
        stem = stem_in(labels, file)
        image = index.find(stem) or images / f"{stem}.jpg"  # The checks report it as missing.
        if image in pairs:
            raise InputError(f"both {pairs[image][0]} and {file} label {image}; remove one")
        pairs[image] = file, image, stem
    return list(pairs.values()), [path for path in index.paths if path not in pairs]


def note_unlabelled(images: list[Path]) -> list[str]:
    if not images:
        return []
    return [f"left out {len(images)} images that have no label file; the first is {images[0]}"]
