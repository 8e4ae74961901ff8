"""Text files that sort images into splits by listing them, such as ImageSets/Main/val.txt."""

import re
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.layout import Candidates, LeftOut
from uavkernels.data.formats.split_names import Certainty, mention_in
from uavkernels.data.formats.text import read_head, read_lines
from uavkernels.data.images import SUFFIXES

# Some lists go on with the image's label file.
_IMAGE_AND_MORE = re.compile(
    rf"(?i)(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))[ \t].*\.(?:xml|txt)"
)


class Listing(NamedTuple):
    """Images that a list, or a key of an index file, puts into one split."""

    source: Path
    name: str
    images: list[Path]


def read_list(file: Path, split: str, finder: ImageFinder) -> list[Path]:
    """Return the images that a list names. A missing one is kept, for the checks to report."""
    names = []
    for _, line in read_lines(file):
        name = line.strip('",;').replace("\\", "/")
        match = _IMAGE_AND_MORE.fullmatch(name)
        names.append(match[1] if match else name)
    found = finder.find_named(file, names, split, is_list=True)
    return [image or file.parent / name for image, name in zip(found, names, strict=True)]


def find_lists(candidates: Candidates, governed: list[Path]) -> tuple[list[Listing], LeftOut]:
    """Read the lists that are named after a split, outside the `governed` folders."""
    index, given = candidates.index, candidates.given
    labels = {*candidates.files, *candidates.others}
    certainties = {
        file: mention.certainty
        for file in index.texts[".txt"]
        if file not in labels
        and (mention := mention_in(file.stem))
        and not any(map(file.is_relative_to, governed))
        and read_head(file).rows
    }
    # VOC also has lists for other tasks, and one such as car_train.txt for each class.
    files = [file for file in certainties if file.parent.name.lower() == "main"] or [*certainties]
    least = max([Certainty.AT_THE_END, *(certainties[file] for file in files)])
    files = [file for file in files if certainties[file] == least]
    if given is not None and given.suffix.lower() == ".txt" and given not in files:
        files.append(given)

    finder, known = ImageFinder(index), set(index.images)
    listings, useless = [], []
    for file in files:
        images = read_list(file, file.stem, finder)
        is_surely_a_list = file == given or file.parent.name.lower() == "main"
        if is_surely_a_list or any(image in known or image.suffix in SUFFIXES for image in images):
            listings.append(Listing(file, file.stem, images))
        else:
            useless.append(file)
    return listings, LeftOut("lists that name no image", useless)
