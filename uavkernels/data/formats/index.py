"""Every file of a data set's folder, listed once."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uavkernels.data import images
from uavkernels.data.formats.split_names import is_plain_split
from uavkernels.data.names import folded
from uavkernels.data.own_files import is_our_folder, is_our_picture
from uavkernels.files import walk_files

TEXT_SUFFIXES = {".txt", ".xml", ".json", ".yaml", ".yml", ".data", ".names", ".labels", ".ini"}
TEXT_SUFFIXES |= {".geojson", ".gpkg", ".shp"}  # The last two only so that a refusal can name them.
# Folders that say what kind of file they hold, and nothing about which images those are.
LABEL_FOLDER = re.compile(r"(?i)labels?|annotations?|annos?|anns?|xmls?|txts?|labeltxt.*")
IMAGE_FOLDER = re.compile(r"(?i)images?|imgs?|img1|jpegimages")


def telling_names(parts: Sequence[str]) -> tuple[str, ...]:
    """Return a path's folders less those like `images` and `labels`, so that twins are equal."""
    return tuple(
        name for name in parts if not (LABEL_FOLDER.fullmatch(name) or IMAGE_FOLDER.fullmatch(name))
    )


@dataclass(eq=False)
class Folder:
    """A folder that holds some of the indexed files, itself or further down."""

    path: Path
    names: tuple[str, ...]  # The telling names that lead to it from the root.
    key: tuple[str, ...]  # The same, whatever their letter case.
    images: list[Path] = field(default_factory=list)  # At any depth, in order.
    own_images: list[Path] = field(default_factory=list)
    children: dict[str, Path] = field(default_factory=dict)  # Folders and texts, by folded name.


class FileIndex:
    """The images and the text files in and below a root, less what uavkernels wrote there."""

    def __init__(self, root: Path) -> None:
        self.root, self.root_name = root, os.path.basename(os.path.abspath(root))
        self._real_root = os.path.realpath(root)
        self.images: list[Path] = []
        self.texts: dict[str, list[Path]] = defaultdict(list)  # By suffix, in lower case.
        self.folders: dict[Path, Folder] = {}
        self._walked: set[Path] = set()
        self.our_folders: list[Path] = []  # Of predictions, which were passed over.
        self.include(root)
        # A walk enters each folder once, but one split may be a link to another.
        for folder in list(self.folders):
            for entry in os.scandir(folder):
                if entry.is_dir() and is_plain_split(entry.name) and not entry.name.startswith("."):
                    self.include(folder / entry.name)

    def include(self, top: Path) -> None:
        """Add a folder that a list names, which may lie outside the root or behind a link."""
        if top in self._walked:
            return
        holders: dict[Path, list[Folder]] = {}
        for file in walk_files(top, images.SUFFIXES | TEXT_SUFFIXES):
            parent = file.parent
            if parent not in holders:
                holders[parent] = [] if parent in self._walked else self._folders_down(top, parent)
            if holders[parent] and not is_our_picture(file):
                self._add(file, holders[parent])
        self._walked.update(folder.path for chain in holders.values() for folder in chain)
        self._walked.add(top)

    def _folders_down(self, top: Path, bottom: Path) -> list[Folder]:
        """Return the folders from `top` to `bottom`, or none if one of them holds our output."""
        chain = [self.folder(top)]
        for name in bottom.relative_to(top).parts:
            path = chain[-1].path / name
            if path not in self.folders and is_our_folder(path):
                if path not in self.our_folders:
                    self.our_folders.append(path)
                return []
            chain[-1].children[folded(name)] = path
            chain.append(self.folder(path))
        return chain

    def _add(self, file: Path, chain: list[Folder]) -> None:
        suffix = file.suffix.lower()
        if suffix in TEXT_SUFFIXES:
            self.texts[suffix].append(file)
            chain[-1].children[folded(file.name)] = file
            return
        self.images.append(file)
        chain[-1].own_images.append(file)
        for folder in chain:
            folder.images.append(file)

    def expect_image(self, image: Path) -> None:
        """Add an image that is not there, so that its labels are read and it is reported."""
        self._add(image, [self.folder(image.parent)])

    def folder(self, path: Path) -> Folder:
        """Return what is known of a folder."""
        if path not in self.folders:
            names = telling_names(Path(os.path.relpath(path, self.root)).parts)
            self.folders[path] = Folder(path, names, tuple(map(folded, names)))
        return self.folders[path]

    def below(self, folder: Path, *names: str) -> Path | None:
        """Return the folder or text file that these names lead to, whatever their letter case."""
        for name in names:
            if (folder / name).exists():
                folder = folder / name
            elif child := self.folder(folder).children.get(folded(name)):
                folder = child
            else:
                return None
        return folder

    def images_below(self, folder: Path) -> list[Path]:
        """Return the images in and below a folder."""
        self.include(folder)
        return self.folder(folder).images

    def spelled(self, path: Path) -> Path:
        """Return a path as the index spells it, so that one file has one path."""
        if ".." in path.parts:
            path = Path(os.path.realpath(path.parent), path.name)
        whole = Path(os.path.abspath(path))
        for root in (os.path.abspath(self.root), self._real_root):
            if whole.is_relative_to(root):
                return self.root / whole.relative_to(root)
        return whole
