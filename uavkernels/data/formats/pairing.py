"""Pairs label files with their images, for the formats that have one file for each image."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from uavkernels.data.formats.finding import ImageFinder, Match, only_one
from uavkernels.data.formats.layout import Candidates
from uavkernels.data.formats.text import read_head
from uavkernels.data.images import SUFFIXES
from uavkernels.data.names import folded
from uavkernels.errors import InputError

_NAME_WORD = re.compile(r"[1-9]\d*|0(?!\d)|[^\W\d_]+")  # Leading zeros are passed over.
_SUFFIX_WORDS = {suffix[1:] for suffix in SUFFIXES} | {"txt", "xml", "json"}


class Pairing(NamedTuple):
    """Which label file is whose."""

    labels: dict[Path, Path]  # By image, in the order of the label files.
    without_image: list[Path]
    second: list[Path]  # Label files for images that have a nearer one, or an equal one.


def pair_labels(candidates: Candidates, wanted: Collection[Path] | None) -> Pairing:
    """Give each image its one label file. `wanted` are the images that matter, if not all do."""
    finder, unsure = ImageFinder(candidates.index), set(candidates.unsure)
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    files = sorted([*candidates.files, *unsure], key=lambda file: file.parts)
    for file in files:
        by_folder[file.parent].append(file)
    label_folders = {file.parent for file in candidates.files}

    matches: dict[Path, Match] = {}
    for folder, own in by_folder.items():
        found = finder.images_of(candidates.index.folder(folder), own, wanted)
        # A file that shows no format is taken for labels only where labels would lie.
        for file, match in found.items():
            if match.is_exact or folder in label_folders or not read_head(file).text.strip():
                matches[file] = match

    # A folder that repeats the labels of a twin folder is a backup, or a detector's output.
    exactly_labelled = {
        image for images, is_exact in matches.values() if is_exact for image in images
    }
    copies = {
        file.parent
        for file, match in matches.items()
        if not match.is_exact and not exactly_labelled.isdisjoint(match.images)
    }
    pairing = Pairing({}, [], [])
    for file in files:
        if file not in matches:
            if file not in unsure:
                pairing.without_image.append(file)
            continue
        if file.parent in copies and not matches[file].is_exact:
            pairing.second.append(file)
            continue
        image = only_one(matches[file].images, file.stem, file)
        if (first := pairing.labels.setdefault(image, file)) != file:
            if (wanted is None or image in wanted) and not filecmp.cmp(first, file, shallow=False):
                raise InputError(f"both {first} and {file} label {image}; move one")
            pairing.second.append(file)
    return pairing


class UnusedLabels:
    """The label files that are not read, asked whether an image might be theirs."""

    def __init__(self, pairing: Pairing, in_other_formats: Iterable[Path]) -> None:
        self._stems = {
            folded(file.stem)
            for file in (*pairing.second, *in_other_formats)
            # An XML file with no objects agrees that its image is background.
            if file.suffix.lower() != ".xml" or "<object" in read_head(file).text.lower()
        }
        self._whole = set(map(_words, pairing.without_image))
        self._pieces = {piece for words in self._whole for piece in _starts_and_ends(words)}

    def may_label(self, image: Path) -> bool:
        """Return whether one has the image's name, or nearly so, as b.jpg.txt has b.jpg's."""
        words = _words(image)
        is_near = words in self._pieces or not self._whole.isdisjoint(_starts_and_ends(words))
        return is_near or folded(image.stem) in self._stems


def _words(file: Path) -> tuple[str, ...]:
    words = _NAME_WORD.findall(folded(unquote(file.stem)))
    return tuple(word for word in words if word not in _SUFFIX_WORDS) or (file.stem,)


def _starts_and_ends(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [piece for cut in range(len(words)) for piece in (words[: cut + 1], words[cut:])]
