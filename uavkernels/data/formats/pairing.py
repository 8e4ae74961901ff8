"""Pairs label files with their images, for the formats that have one file for each image."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Collection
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
_HASH = re.compile(r"^[0-9a-f]{8}-|\.rf\..*")  # As Label Studio and Roboflow add them.
_SUFFIX_WORDS = {suffix[1:] for suffix in SUFFIXES} | {"txt", "xml", "json"}


class Pairing(NamedTuple):
    """Which label file is whose."""

    labels: dict[Path, Path]  # By image, in the order of the label files.
    without_image: list[Path]
    second: list[Path]  # Label files for images that have a nearer one, or an equal one.


def pair_labels(candidates: Candidates, wanted: Collection[Path] | None) -> Pairing:
    """Give each image its one label file. `wanted` are the images that matter, if not all do."""
    files = sorted([*candidates.files, *candidates.unsure], key=lambda file: file.parts)
    matches = _match(candidates, files, wanted)
    # A folder that repeats the labels of a twin folder is a backup, or a detector's output.
    exactly_labelled = {image for own in matches.values() if own.is_exact for image in own.images}
    copies = {
        file.parent
        for file, match in matches.items()
        if not match.is_exact and not exactly_labelled.isdisjoint(match.images)
    }
    labels: dict[Path, Path] = {}
    second = []
    for file in files:
        if file not in matches:
            continue
        if file.parent in copies and not matches[file].is_exact:
            second.append(file)
            continue
        image = only_one(matches[file].images, file.stem, file)
        if (first := labels.setdefault(image, file)) != file:
            if (wanted is None or image in wanted) and not filecmp.cmp(first, file, shallow=False):
                raise InputError(f"both {first} and {file} label {image}; move one")
            second.append(file)

    # A file that shows no format may be damaged labels, if it is named as an unlabelled image.
    unsure = set(candidates.unsure) - matches.keys()
    if unsure:
        names = {name_words(image) for image in candidates.index.images if image not in labels}
        unsure = {file for file in unsure if name_words(file) not in names}
    without_image = [file for file in files if file not in matches and file not in unsure]
    return Pairing(labels, without_image, second)


def _match(
    candidates: Candidates, files: list[Path], wanted: Collection[Path] | None
) -> dict[Path, Match]:
    finder, by_folder = ImageFinder(candidates.index), defaultdict(list)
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

    # Where one flight's images are missing, its labels must not go to another's of the same names.
    def closeness(match: Match) -> tuple[bool, int]:
        return match.is_exact, match.shared

    closest: dict[Path, tuple[bool, int]] = {}
    for match in matches.values():
        folder = match.images[0].parent
        closest[folder] = max(closeness(match), closest.get(folder, (False, 0)))
    return {
        file: match
        for file, match in matches.items()
        if not (match.is_elsewhere and closeness(match) < closest[match.images[0].parent])
    }


def name_words(file: Path) -> tuple[str, ...]:
    """Return the words and numbers of a file's name, less suffixes and hashes."""
    words = _NAME_WORD.findall(_HASH.sub("", folded(unquote(file.stem))))
    return tuple(word for word in words if word not in _SUFFIX_WORDS) or (file.stem,)
