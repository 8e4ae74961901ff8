"""Decides which images with no label file may be taught as background."""

from pathlib import Path

from uavkernels.data.formats.index import IMAGE_FOLDER
from uavkernels.data.formats.layout import Candidates
from uavkernels.data.formats.pairing import Pairing, name_words
from uavkernels.data.formats.split_names import is_plain_split
from uavkernels.data.formats.text import read_head
from uavkernels.data.names import folded


def find_backgrounds(
    candidates: Candidates, pairing: Pairing, listed: set[Path]
) -> tuple[set[Path], list[Path]]:
    """Return the backgrounds, and the images that would be but for a label that may be theirs.

    A background is listed, or lies among labelled images. Others, such as masks or a flight that
    nobody has labelled yet, are neither.
    """
    index, unused = candidates.index, _UnusedLabels(candidates, pairing)
    labelled_folders = {image.parent for image in pairing.labels}

    def labelled_folder_around(folder: Path) -> Path | None:
        # A folder of backgrounds may lie inside one of labelled images, but a split may not.
        while folder not in labelled_folders:
            is_top = index.root in (folder, folder.parent) or folder == folder.parent
            if is_top or IMAGE_FOLDER.fullmatch(folder.name) or is_plain_split(folder.name):
                return None
            folder = folder.parent
        return folder

    around = {own: labelled_folder_around(own) for own in {image.parent for image in index.images}}
    backgrounds, doubtful = set(), []
    for image in index.images:
        folder = around[image.parent]
        if image in pairing.labels or not (folder or image in listed):
            continue
        is_a_copy = folder is not None and folder / image.name in pairing.labels  # As a thumbnail.
        if is_a_copy or unused.may_label(image):
            doubtful.append(image)
        else:
            backgrounds.add(image)
    return backgrounds, doubtful


class _UnusedLabels:
    """The label files that are not read, asked whether an image might be theirs."""

    def __init__(self, candidates: Candidates, pairing: Pairing) -> None:
        self._stems = {
            folded(file.stem)
            for file in (*pairing.second, *candidates.others)
            # An XML file with no objects agrees that its image is background.
            if file.suffix.lower() != ".xml" or "<object" in read_head(file).text.lower()
        }
        self._whole = set(map(name_words, pairing.without_image))
        self._pieces = {piece for words in self._whole for piece in _starts_and_ends(words)}

    def may_label(self, image: Path) -> bool:
        """Return whether one has the image's name, or nearly so, as b.jpg.txt has b.jpg's."""
        if folded(image.stem) in self._stems:
            return True
        words = name_words(image)
        return words in self._pieces or not self._whole.isdisjoint(_starts_and_ends(words))


def _starts_and_ends(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [piece for cut in range(len(words)) for piece in (words[: cut + 1], words[cut:])]
