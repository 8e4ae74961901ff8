"""What every reader gives: labels as the files state them, not yet checked against the images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import Category, pair_classes
from uavkernels.errors import InputError

LABELLED_AREA = "labelled area"  # The class of a polygon in which every object is labelled.


class Kind(IntEnum):
    """What a row stands for."""

    OBJECT = 0
    DIFFICULT = 1  # An object that the dota protocol ignores.
    CROWD = 2  # Excuses detections of its class.
    REGION = 3  # Of no class, and not labelled inside.
    OTHER = 4  # Of no class, and as good as background.
    DONT_CARE = 5  # A region whose detections count under no protocol.


class ImageLabels(NamedTuple):
    """One image's rows."""

    path: Path
    file: Path  # That holds its labels.
    places: np.ndarray  # Each box's line or row in that file.
    boxes: np.ndarray  # (N, 4) corners
    labels: np.ndarray
    kinds: np.ndarray
    size: tuple[int, int] = (0, 0)  # The stated width and height, if any.
    areas: np.ndarray | None = None  # Stated ones, where above 0.
    id: int | str | None = None  # By default its file's name.
    row_files: np.ndarray | None = None  # Each row's file, where several label the image.
    outlines: Sequence[list[np.ndarray]] = ()  # The rings around a raster's labelled ground.

    def take(self, rows: np.ndarray) -> "ImageLabels":
        """Return the image with only some of its rows."""
        return self._replace(
            places=self.places[rows],
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            kinds=self.kinds[rows],
            areas=None if self.areas is None else self.areas[rows],
            row_files=None if self.row_files is None else self.row_files[rows],
        )

    @classmethod
    def empty(cls, image: Path) -> "ImageLabels":
        """Return the rows of an image that has no label file."""
        nothing = np.zeros(0, dtype=int)
        return cls(image, image, nothing, np.zeros((0, 4)), nothing, nothing)


@dataclass
class Labels:
    """One split's rows."""

    images: list[ImageLabels]
    # Plain names where the format declares no classes, so that these are just the ones met.
    classes: tuple[Category, ...] | list[str]
    protocol: str = "coco"
    normalised: bool = False  # Whether boxes are in shares of the image's sides.
    place: str = "line {}"
    remarks: Sequence[str] = ()  # What the reader had to assume.

    def where(self, image: ImageLabels, row: int) -> str:
        """Return the file and the place in it that state one of an image's rows."""
        file = image.file if image.row_files is None else image.row_files[row]
        return f"{file}, {self.place.format(image.places[row])}"


def distinct(file: Path, classes: tuple[Category, ...]) -> tuple[Category, ...]:
    """Return the classes that a file declares, unless two of them share a name."""
    counts = Counter(category.name for category in classes)
    if len(counts) < len(classes):
        name, count = counts.most_common(1)[0]
        raise InputError(f"{file}: {count} categories are named {name!r}; rename or join them")
    return classes


def join_classes(
    lists: Sequence[tuple[Category, ...]],
) -> tuple[tuple[Category, ...], list[np.ndarray]]:
    """Return the classes of several lists, joined by name, and each list's indices into them.

    The ids are kept unless two classes would share one. Then they count from 1.
    """
    joined = list(lists[0]) if lists else []
    for own in lists[1:]:
        indices = pair_classes(own, joined)
        joined += [category for category, index in zip(own, indices, strict=True) if index < 0]
    if len({category.id for category in joined}) < len(joined):
        joined = [Category(number, name) for number, (_, name) in enumerate(joined, start=1)]
    return tuple(joined), [pair_classes(own, joined) for own in lists]


def rows_by_image(image_of: np.ndarray, images: int) -> list[np.ndarray]:
    """Return each image's rows, in order, given each row's image."""
    order = np.argsort(image_of, kind="stable")
    return np.split(order, np.searchsorted(image_of[order], np.arange(1, images)))[:images]


def number_names(names: list[str], met: dict[str, int]) -> np.ndarray:
    """Return each name's index in `met`, which new names join."""
    return np.array([met.setdefault(name, len(met)) for name in names], dtype=np.int64)
