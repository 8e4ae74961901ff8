"""The one rule that finds the image which a label file, or a name in a file, stands for.

The search starts in the nearest folder around that file which holds images, where `images` and
`labels` count as one folder. The same path wins, and then the longest shared end of the path.
Where names repeat, the split decides. If that leaves two images, the data set is refused.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from uavkernels.data.formats.index import FileIndex, Folder, telling_names
from uavkernels.data.formats.split_names import mention_along, split_kind
from uavkernels.data.images import SUFFIXES
from uavkernels.data.names import folded
from uavkernels.errors import InputError

Key = tuple[str, ...]
Folders = tuple[Folder, ...]


class Match(NamedTuple):
    """The images that a label file fits best, of which there should be one."""

    images: list[Path]
    is_exact: bool  # Whether they have its path, and not just the same end.


class ImageFinder:
    """Looks images up in time that does not grow with the data set."""

    def __init__(self, index: FileIndex) -> None:
        self.index = index
        self._under: dict[Key, list[Folder]] = defaultdict(list)
        for folder in index.folders.values():
            if folder.own_images:
                for length in range(len(folder.key) + 1):
                    self._under[folder.key[:length]].append(folder)
        self._by_end: dict[Key, dict[Key, list[Folder]]] = {}
        self._by_name: dict[Folders, dict[str, list[Path]]] = {}

    def images_of(
        self, folder: Folder, label_files: Iterable[Path], wanted: Collection[Path] | None
    ) -> dict[Path, Match]:
        """Return the images of one folder's label files. Those with no image are left out.

        With `wanted`, a doubt about other images than those is no reason to stop.
        """
        scope = self._scope(folder)
        fitting, *_ = self._tiers(scope, folder.names[len(scope) :], split=None)
        by_name, matches = self._names(fitting), {}
        for file in label_files:
            found = [i for i in by_name.get(folded(file.stem), ()) if _is_stem(file.stem, i)]
            exact = self._in_folder(found, folder.key)
            found = _preferring(exact or found, lambda image: image.parent == folder.path)
            if wanted is not None and len(found) > 1:
                found = [image for image in found if image in wanted]
            if found:
                matches[file] = Match(found, bool(exact))
        return matches

    def find_named(
        self, file: Path, names: Sequence[str], split: str, *, is_list: bool
    ) -> list[Path | None]:
        """Return the image for each path that a file of a split names, or None.

        A list only sorts images into splits, so it may take them from any folder. Labels may not,
        or one missing image would be stood in for by another split's of the same name.
        """
        scope = self._scope(self.index.folder(file.parent))
        found: list[Path | None] = [None] * len(names)
        by_folder: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            found[place] = self._at_its_path(file, name)
            if found[place] is None:
                by_folder[name.rpartition("/")[0]].append(place)

        for stated, places in by_folder.items():
            folders = telling_names([n for n in stated.split("/") if n not in ("", ".", "..")])
            key = (*scope, *map(folded, folders))
            tiers = self._tiers(scope, folders, split)
            for tier in tiers if is_list else tiers[:-1]:
                by_name = self._names(tier)
                for place in places:
                    name = names[place].rpartition("/")[2]
                    if found[place] is None and (images := _called(name, by_name, is_list)):
                        images = self._in_folder(images, key) or images
                        found[place] = only_one(images, name, file)
                if not is_list and any(found[place] for place in places):
                    break
        return found

    def folders_called(self, file: Path, name: str) -> list[Folder]:
        """Return the nearest folders of images that have this name."""
        by_end = self._folders_by_end(self._scope(self.index.folder(file.parent)))
        return by_end.get((folded(name),), [])

    def _at_its_path(self, file: Path, name: str) -> Path | None:
        if "/" in name:
            for start in (file.parent, self.index.root):
                if Path(name).suffix.lower() in SUFFIXES and os.path.isfile(start / name):
                    return self.index.spelled(start / name)
        return None

    def _scope(self, folder: Folder) -> Key:
        """Return the key of the nearest folder, from this one upward, that holds images."""
        key = folder.key
        while key and key not in self._under:
            key = key[:-1]
        return key

    def _folders_by_end(self, scope: Key) -> dict[Key, list[Folder]]:
        if scope not in self._by_end:
            by_end = self._by_end[scope] = defaultdict[Key, list[Folder]](list)
            for folder in self._under.get(scope, ()):
                for start in range(len(scope), len(folder.key) + 1):
                    by_end[folder.key[start:]].append(folder)
        return self._by_end[scope]

    def _tiers(self, scope: Key, stated: Sequence[str], split: str | None) -> list[Folders]:
        """Return the folders that end most like `stated`, in groups from the likeliest down.

        The last group is of other splits. With no `split`, all the rest are one group.
        """
        by_end, end = self._folders_by_end(scope), tuple(map(folded, stated))
        while end and end not in by_end:
            end = end[1:]
        mention = mention_along(stated[: len(stated) - len(end)])
        kind = (split_kind(split) if split else None) or (mention.kind if mention else None)

        named, alike, neutral, others = [], [], [], []
        for folder in by_end.get(end, ()):
            between = folder.names[len(scope) : len(folder.names) - len(end)]
            own = mention_along(between)
            if split and folded(split) in map(folded, between):
                named.append(folder)
            elif own and own.kind == kind:
                alike.append(folder)
            elif own is None or kind is None or _share_images(own.kind, kind) or (end and split):
                neutral.append(folder)
            else:
                others.append(folder)
        if split is None:
            return [tuple(alike or neutral), tuple(others)]
        return [tuple(named), tuple(alike), tuple(neutral), tuple(others)]

    def _names(self, folders: Folders) -> dict[str, list[Path]]:
        """Return the images in some folders, by their folded names with and without the suffix."""
        if folders not in self._by_name:
            by_name = self._by_name[folders] = defaultdict[str, list[Path]](list)
            for folder in folders:
                for image in folder.own_images:
                    by_name[folded(image.name)].append(image)
                    by_name[folded(image.stem)].append(image)
        return self._by_name[folders]

    def _in_folder(self, images: list[Path], key: Key) -> list[Path]:
        return [image for image in images if self.index.folder(image.parent).key == key]


def _share_images(kind: str, other: str) -> bool:
    return {kind, other} in ({"trainval", "train"}, {"trainval", "val"})


def _is_stem(stem: str, image: Path) -> bool:
    return folded(image.stem) == folded(stem)


def _called(name: str, by_name: dict[str, list[Path]], any_suffix: bool) -> list[Path]:
    """Label Studio writes names as they stand in a URL, and a list may name the label files."""
    spellings = [name, unquote(name).rpartition("/")[2]]
    if any_suffix and Path(name).suffix.lower() in {*SUFFIXES, ".xml", ".txt"}:
        spellings.append(Path(name).stem)
    return next((by_name[key] for key in map(folded, spellings) if key in by_name), [])


def _preferring(images: list[Path], is_better: Callable[[Path], bool]) -> list[Path]:
    return list(filter(is_better, images)) or images


def only_one(images: list[Path], name: str, file: Path) -> Path:
    """Return the image that a name in `file` stands for. Letter case only breaks a tie."""
    if len(images) > 1:
        images = _preferring(images, lambda image: name in (image.name, image.stem))
    if len(images) > 1:
        raise InputError(f"{file}: both {images[0]} and {images[1]} could be {name}; move one")
    return images[0]
