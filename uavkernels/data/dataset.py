"""Labelled images in memory. Boxes are (x0, y0, x1, y1) in the upright image's pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from uavkernels.data.images import BACKGROUND, read_image
from uavkernels.data.names import folded
from uavkernels.errors import InputError


class Category(NamedTuple):
    id: int  # The label file's own.
    name: str


def pair_classes(classes: Sequence[Category], others: Sequence[Category]) -> np.ndarray:
    """Each class's index among the others, or -1. Letter case only breaks a tie."""
    exact = {category.name: index for index, category in enumerate(others)}
    loose = {folded(category.name): index for index, category in enumerate(others)}
    return np.array([exact.get(name, loose.get(folded(name), -1)) for _, name in classes], int)


class DetectionArrays(NamedTuple):
    """The detections in one image."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, which: np.ndarray) -> "DetectionArrays":
        return DetectionArrays(*(array[which] for array in self))


@dataclass(frozen=True)
class Split:
    """Flat arrays, which forked loader workers share; Python objects would be copied into each."""

    name: str
    source: Path  # The label file or folder.
    protocol: str  # By which its benchmark scores.
    classes: tuple[Category, ...]
    paths: np.ndarray  # (images,) strings
    ids: np.ndarray  # (images,) strings: what result files call them.
    sizes: np.ndarray  # (images, 2) as width, height
    starts: np.ndarray  # (images + 1,): where each image's rows start in the arrays below.
    boxes: np.ndarray
    labels: np.ndarray  # Indices into `classes`.
    areas: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    regions: np.ndarray  # (regions, 4) that were left unlabelled.
    region_images: np.ndarray  # (regions,) rising image indices

    def __len__(self) -> int:
        return len(self.paths)

    def read_image(self, index: int) -> Image.Image:
        return read_image(Path(self.paths[index]))

    def images(self) -> Iterator[Image.Image]:
        return map(self.read_image, range(len(self)))

    def subset(self, images: np.ndarray, name: str) -> Self:
        """The images at these rising indices."""
        counts = np.diff(self.starts)
        rows = np.repeat(np.isin(np.arange(len(self)), images), counts)
        regions = np.isin(self.region_images, images)
        return replace(
            self,
            name=name,
            paths=self.paths[images],
            ids=self.ids[images],
            sizes=self.sizes[images],
            starts=np.append(0, counts[images].cumsum()),
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            areas=self.areas[rows],
            crowd=self.crowd[rows],
            difficult=self.difficult[rows],
            regions=self.regions[regions],
            region_images=np.searchsorted(images, self.region_images[regions]),
        )

    def rows(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def regions_of(self, index: int) -> np.ndarray:
        return self.regions[slice(*np.searchsorted(self.region_images, [index, index + 1]))]

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The boxes and labels to train on, which leaves out crowd regions."""
        rows = self.rows(index)
        single = ~self.crowd[rows]
        return self.boxes[rows][single], self.labels[rows][single]

    def with_classes(self, classes: Sequence[Category]) -> Self:
        """Relabelled for a model's classes, which are paired by name: ids differ between files."""
        relabel = pair_classes(self.classes, classes)
        for label in np.unique(self.labels):
            if relabel[label] < 0:
                names = ", ".join(repr(category.name) for category in classes)
                raise InputError(
                    f"{self.source} has objects of class {self.classes[label].name!r}, "
                    f"but the model's classes are {names}"
                )
        return replace(self, classes=tuple(classes), labels=relabel[self.labels])


def hide_unlabelled(image: Image.Image, split: Split, index: int) -> None:
    """Greys out ignored regions and crowds, whose objects would be taught as background."""
    rows = split.rows(index)
    hidden = np.vstack([split.regions_of(index), split.boxes[rows][split.crowd[rows]]])
    if len(hidden) == 0:
        return
    mask = Image.new("1", image.size)
    for boxes, value in ((hidden, 1), (split.objects(index)[0], 0)):
        for corners in boxes.clip(0, image.size * 2).round().astype(int).tolist():
            mask.paste(value, corners)
    image.paste((BACKGROUND,) * 3, mask=mask)
