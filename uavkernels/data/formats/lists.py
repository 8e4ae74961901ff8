"""Text files that sort images into splits by listing them, such as ImageSets/Main/val.txt."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.layout import Candidates, LeftOut
from uavkernels.data.formats.split_names import Certainty, mention_in, split_kind
from uavkernels.data.formats.text import read_head, read_lines
from uavkernels.data.images import SUFFIXES

_IMAGE_SUFFIX = "|".join(map(re.escape, SUFFIXES))
# Some lists go on with the image's label file.
_IMAGE_AND_MORE = re.compile(rf"(?i)(.*?(?:{_IMAGE_SUFFIX}))[ \t].*\.(?:xml|txt)")


class Listing(NamedTuple):
    """Images that a list, or a key of an index file, puts into one split."""

    source: Path
    name: str
    images: list[Path]


def read_list(file: Path, split: str, finder: ImageFinder) -> list[Path]:
    """Return the images that a list names. A missing one is kept, for the checks to report."""
    names = [_stated_name(line) for _, line in read_lines(file)]
    found = finder.find_named(file, names, split, is_list=True)
    return [image or file.parent / name for image, name in zip(found, names, strict=True)]


def _stated_name(line: str) -> str:
    name = line.strip().strip('",;').replace("\\", "/")
    match = _IMAGE_AND_MORE.fullmatch(name)
    return match[1] if match else name


def find_lists(
    candidates: Candidates, stated: Collection[Listing] = ()
) -> tuple[list[Listing], LeftOut]:
    """Read the lists that are named after a split, but for splits that an index file `stated`.

    Of several lists for one kind of split, those whose names say it most plainly are read.
    """
    index, given = candidates.index, candidates.given
    labels = {*candidates.files, *candidates.others}
    taken = {(listing.source.parent, split_kind(listing.name)) for listing in stated}
    stems = {image.stem.lower() for image in index.images}
    mentions = {
        file: mention
        for file in index.texts[".txt"]
        if file not in labels
        and (mention := mention_in(file.stem))
        and taken.isdisjoint((folder, mention.kind) for folder in file.parents)
        and _is_a_list(file, stems)
    }
    if any(map(_is_in_main, mentions)):  # VOC has lists for its other tasks beside those.
        mentions = {file: own for file, own in mentions.items() if _is_in_main(file)}
    surest: dict[str, Certainty] = {}
    for mention in mentions.values():
        surest[mention.kind] = max(mention.certainty, surest.get(mention.kind, mention.certainty))
    files = [file for file, own in mentions.items() if own.certainty == surest[own.kind]]
    if given is not None and given.suffix.lower() == ".txt" and given not in files:
        files.append(given)

    finder = ImageFinder(index)
    listings = [Listing(file, file.stem, read_list(file, file.stem, finder)) for file in files]
    unused = sorted(mentions.keys() - set(files))
    return listings, LeftOut("lists for splits that have a plainer one", unused)


def _is_in_main(file: Path) -> bool:
    return file.parent.name.lower() == "main"


def _is_a_list(file: Path, stems: set[str]) -> bool:
    """Return whether a file begins with names of images, and not with notes or a log."""
    head = read_head(file)
    if _is_in_main(file) and head.rows:
        # Each class has a list too, such as car_train.txt, whose rows end on a flag.
        is_of_a_class = "_" in file.stem and head.rows[0][1:][-1:] in (["1"], ["0"], ["-1"])
        return not is_of_a_class
    names = [Path(_stated_name(line).lower()) for line in head.text.strip().splitlines()[:20]]
    return any(name.suffix in SUFFIXES or {name.name, name.stem} & stems for name in names)
