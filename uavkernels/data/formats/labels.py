"""What every reader gives: labels as the files state them, not yet checked against the images."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError


class Kind(IntEnum):
    OBJECT = 0
    DIFFICULT = 1  # An object that the dota protocol ignores.
    CROWD = 2  # Excuses detections of its class.
    REGION = 3  # Of no class, and not labelled inside.
    OTHER = 4  # Of no class, and as good as background.


class ImageLabels(NamedTuple):
    path: Path
    id: str
    file: Path  # That holds its labels.
    places: np.ndarray  # Each box's line or row in that file.
    boxes: np.ndarray  # (N, 4) corners
    labels: np.ndarray
    kinds: np.ndarray
    size: tuple[int, int] = (0, 0)  # The stated width and height, if any.
    areas: np.ndarray | None = None  # Stated ones, where above 0.


@dataclass
class Labels:
    images: list[ImageLabels]
    # Plain names where the format declares no classes, so that these are just the ones met.
    classes: tuple[Category, ...] | list[str]
    protocol: str = "coco"
    normalised: bool = False  # Whether boxes are in shares of the image's sides.
    place: str = "line {}"
    notes: list[str] = field(default_factory=list)


class Part(NamedTuple):
    """A split that has been found, but not read."""

    name: str
    source: Path
    read: Callable[[], Labels]


def distinct(file: Path, classes: tuple[Category, ...]) -> tuple[Category, ...]:
    for name, count in Counter(category.name for category in classes).most_common(1):
        if count > 1:
            raise InputError(f"{file}: {count} categories are named {name!r}; rename or join them")
    return classes


def from_corner_and_sides(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def rows_by_image(image_of: np.ndarray, images: int) -> list[np.ndarray]:
    order = np.argsort(image_of, kind="stable")
    return np.split(order, np.searchsorted(image_of[order], np.arange(1, images)))[:images]


def number_names(names: list[str], met: dict[str, int]) -> np.ndarray:
    """Each name's index in `met`, which new names join."""
    return np.array([met.setdefault(name, len(met)) for name in names], dtype=np.int64)
