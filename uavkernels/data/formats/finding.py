"""The one rule that finds the image which a label file, or a name in a file, stands for.

The search starts in the nearest folder around that file which holds images, where `images` and
`labels` count as one folder. The same path wins, and then the longest shared end of the path.
Where names repeat, the split decides. If that leaves two images, the data set is refused.
"""

import os
import re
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

Key = tuple[str, ...]  # A folder's names from the root, as in `Folder.key`.
ImagesByName = dict[str, list[Path]]  # By folded name, both with and without the suffix.


class Match(NamedTuple):
    """The images that a label file fits best, of which there should be one."""

    images: list[Path]
    is_exact: bool  # Whether they have its path, and not just the same end.
    shared: int  # How many folders the two paths end with alike.
    is_elsewhere: bool  # Whether each path has a folder of its own before those.


class _Tiers(NamedTuple):
    """The images in the folders that end alike, from the likeliest for one split to the least."""

    named: ImagesByName  # In a folder with the split's very name.
    alike: ImagesByName  # In a split of the same kind.
    neutral: ImagesByName  # In no split, or in a trainval.
    others: ImagesByName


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
        self._tiers: dict[tuple[Key, Key, str | None], _Tiers] = {}

    def images_of(
        self, folder: Folder, label_files: Iterable[Path], wanted: Collection[Path] | None
    ) -> dict[Path, Match]:
        """Return the images of one folder's label files. Those with no image are left out.

        With `wanted`, a doubt about other images than those is no reason to stop.
        """
        scope = self._scope(folder)
        stated = folder.names[len(scope) :]
        end = self._longest_end(scope, stated)
        mention = mention_along(stated[: len(stated) - len(end)])
        tiers = self._tiers_for(scope, end, mention.kind if mention else None)
        matches = {}
        for file in label_files:
            stem = folded(file.stem)
            found = [*tiers.named.get(stem, ()), *tiers.alike.get(stem, ())]
            found = [i for i in found or tiers.neutral.get(stem, []) if folded(i.stem) == stem]
            exact = self._in_folder(found, folder.key)
            found = _preferring(exact or found, lambda image: image.parent == folder.path)
            if wanted is not None and len(found) > 1:
                found = [image for image in found if image in wanted]
            if found:
                lengths = len(folder.key), len(self.index.folder(found[0].parent).key)
                is_elsewhere = min(lengths) > len(scope) + len(end)
                matches[file] = Match(found, bool(exact), len(end), is_elsewhere)
        return matches

    def find_named(
        self, file: Path, names: Sequence[str], split: str, *, is_list: bool
    ) -> list[Path | None]:
        """Return the image for each path that a file of a split names, or None.

        A list only sorts images into splits, so it may take them from any folder. Labels may not,
        or one missing image would be stood in for by another split's of the same name.
        """
        scope = self._scope(self.index.folder(file.parent))
        found = [self._at_its_path(file, name) for name in names]
        by_folder: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            by_folder[name.rpartition("/")[0]].append(place)
        stated = {
            folder: telling_names([part for part in folder.split("/") if part.strip(".")])
            for folder in by_folder
        }
        all_stated = {folded(name) for own in stated.values() for name in own}

        for folder, places in by_folder.items():
            own = tuple(map(folded, stated[folder]))
            end = self._longest_end(scope, own)
            tiers = self._tiers_for(scope, end, split)
            for by_name in tiers if is_list else tiers[:-1]:
                for place in places:
                    if found[place] is not None:
                        continue
                    name = names[place].rpartition("/")[2]
                    images = [
                        image
                        for image in _called(name, by_name, any_suffix=is_list)
                        if not self._is_another_flights(image, own, len(end), all_stated)
                    ]
                    if images:
                        images = self._in_folder(images, (*scope, *own)) or images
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

    def _is_another_flights(self, image: Path, stated: Key, shared: int, known: set[str]) -> bool:
        """Return whether an image's folder is a sibling of the stated one, not its new name.

        It is one if the same file names it elsewhere, or if the two differ only in a number.
        """
        key = self.index.folder(image.parent).key
        if min(len(key), len(stated)) <= shared:
            return False
        ours, theirs = key[-shared - 1], stated[-shared - 1]
        if ours in stated or split_kind(ours):
            return False
        return ours in known or re.sub(r"\d+", "#", ours) == re.sub(r"\d+", "#", theirs)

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

    def _longest_end(self, scope: Key, stated: Sequence[str]) -> Key:
        """Return the longest end of some stated folders that a folder of images ends with."""
        by_end, end = self._folders_by_end(scope), tuple(map(folded, stated))
        while end and end not in by_end:
            end = end[1:]
        return end

    def _tiers_for(self, scope: Key, end: Key, split: str | None) -> _Tiers:
        if (scope, end, split) in self._tiers:
            return self._tiers[scope, end, split]
        tiers = self._tiers[scope, end, split] = _Tiers({}, {}, {}, {})
        kind = split_kind(split) if split else None
        for folder in self._folders_by_end(scope).get(end, ()):
            between = folder.names[len(scope) : len(folder.names) - len(end)]
            own = mention_along(between)
            if split and folded(split) in map(folded, between):
                by_name = tiers.named
            elif own and own.kind == kind:
                by_name = tiers.alike
            elif own is None or kind is None or _share_images(own.kind, kind):
                by_name = tiers.neutral
            else:
                by_name = tiers.others
            for image in folder.own_images:
                by_name.setdefault(folded(image.name), []).append(image)
                by_name.setdefault(folded(image.stem), []).append(image)
        return tiers

    def _in_folder(self, images: list[Path], key: Key) -> list[Path]:
        return [image for image in images if self.index.folder(image.parent).key == key]


def _share_images(kind: str, other: str) -> bool:
    return {kind, other} in ({"trainval", "train"}, {"trainval", "val"})


def _called(name: str, by_name: ImagesByName, any_suffix: bool) -> list[Path]:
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
