"""Labelled images in memory. Boxes are (x0, y0, x1, y1) in the upright image's pixels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from uavkernels.data.ground.patch import Patch
from uavkernels.data.images import BACKGROUND, read_image
from uavkernels.data.names import folded
from uavkernels.errors import InputError


class Category(NamedTuple):
    id: int  # The label file's own.
    name: str


def pair_classes(classes: Sequence[Category], others: Sequence[Category]) -> np.ndarray:
    """Return each class's index among the others, or -1. Letter case only breaks a tie."""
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


NO_DETECTIONS = DetectionArrays(np.zeros((0, 4)), np.zeros(0), np.zeros(0, dtype=int))


class Marks(NamedTuple):
    """Boxes in a split's images that are not trained on, each with one value."""

    images: np.ndarray  # Rising indices.
    boxes: np.ndarray
    values: np.ndarray

    def in_image(self, index: int) -> "Marks":
        """Return those of one image."""
        rows = slice(*np.searchsorted(self.images, [index, index + 1]))
        return Marks(*(array[rows] for array in self))

    def in_subset(self, images: np.ndarray) -> "Marks":
        """Return those of the images at these rising indices, which are numbered anew."""
        rows = np.isin(self.images, images)
        return Marks(
            np.searchsorted(images, self.images[rows]), self.boxes[rows], self.values[rows]
        )


@dataclass(frozen=True)
class Split:
    """Flat arrays, which forked loader workers share; Python objects would be copied into each."""

    name: str
    source: Path  # The label file or folder.
    protocol: str  # By which its benchmark scores.
    classes: tuple[Category, ...]
    paths: np.ndarray  # (images,) strings
    ids: np.ndarray  # (images,) strings: what result files call them.
    numeric_ids: np.ndarray  # (images,): whether a JSON file has that id as a number.
    sizes: np.ndarray  # (images, 2) as width, height
    starts: np.ndarray  # (images + 1,): where each image's rows start in the arrays below.
    boxes: np.ndarray
    labels: np.ndarray  # Indices into `classes`.
    areas: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    stated_rows: np.ndarray  # For each row that the files state, repeats too, its row here.
    regions: Marks  # That were left unlabelled, with whether every protocol ignores them.
    without_area: Marks  # Boxes that nothing can match, with their labels.
    # The images that are windows of rasters, by index. Their paths are those of the rasters.
    patches: Mapping[int, Patch] = field(default_factory=dict)
    resolution: float | None = None  # The metres per pixel to which those were resampled.

    def __len__(self) -> int:
        return len(self.paths)

    def read_image(self, index: int) -> Image.Image:
        if index in self.patches:
            return self.patches[index].read()
        return read_image(Path(self.paths[index]))

    def images(self) -> Iterator[Image.Image]:
        return map(self.read_image, range(len(self)))

    def subset(self, images: np.ndarray, name: str) -> Self:
        """Return the images at these rising indices."""
        counts = np.diff(self.starts)
        rows = np.repeat(np.isin(np.arange(len(self)), images), counts)
        return replace(
            self,
            name=name,
            paths=self.paths[images],
            ids=self.ids[images],
            numeric_ids=self.numeric_ids[images],
            sizes=self.sizes[images],
            starts=np.append(0, counts[images].cumsum()),
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            areas=self.areas[rows],
            crowd=self.crowd[rows],
            difficult=self.difficult[rows],
            stated_rows=(rows.cumsum() - 1)[self.stated_rows[rows[self.stated_rows]]],
            regions=self.regions.in_subset(images),
            without_area=self.without_area.in_subset(images),
            patches={new: self.patches[i] for new, i in enumerate(images) if i in self.patches},
        )

    def rows(self, index: int) -> slice:
        """Return where an image's rows lie in `boxes` and the arrays like it."""
        return slice(self.starts[index], self.starts[index + 1])

    def regions_of(self, index: int) -> np.ndarray:
        """Return the (N, 4) regions of an image that were left unlabelled."""
        return self.regions.in_image(index).boxes

    def as_stated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `starts`, `boxes` and `labels` with the repeated rows still in them."""
        rows = self.stated_rows
        return np.searchsorted(rows, self.starts), self.boxes[rows], self.labels[rows]

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes and labels to train on, which leaves out crowd regions."""
        rows = self.rows(index)
        single = ~self.crowd[rows]
        return self.boxes[rows][single], self.labels[rows][single]

    def with_classes(self, classes: Sequence[Category]) -> Self:
        """Relabel for a model's classes, which are paired by name: ids differ between files."""
        relabel = pair_classes(self.classes, classes)
        for label in np.unique(self.labels):
            if relabel[label] < 0:
                name, names = self.classes[label].name, [own.name for own in classes]
                raise InputError(
                    f"{self.source} has objects of class {name!r}, but the model's classes are "
                    f"{', '.join(map(repr, names))}; if it is one of those, evaluate takes "
                    f"--map {name}={names[0]}"
                )
        return self._relabelled(classes, relabel)

    def renamed(self, new_names: Mapping[str, str]) -> tuple[Self, np.ndarray]:
        """Give some classes other names, and join those that then share one.

        Returns the split, and the new index of each of this split's classes.
        """
        names = [category.name for category in self.classes]
        places = pair_classes([Category(0, old) for old in new_names], self.classes)
        for place, (old, new) in zip(places, new_names.items(), strict=True):
            if place < 0:
                known = ", ".join(repr(category.name) for category in self.classes)
                raise InputError(f"{self.source} has no class {old!r} to map, only {known}")
            names[place] = new
        spellings = {folded(name): name for name in new_names.values()}
        names = [spellings.get(folded(name), name) for name in names]
        ids: dict[str, int] = {}
        for name, category in zip(names, self.classes, strict=True):
            ids.setdefault(name, category.id)
        classes = [Category(id, name) for name, id in ids.items()]
        relabel = pair_classes([Category(0, name) for name in names], classes)
        return self._relabelled(classes, relabel), relabel

    def _relabelled(self, classes: Sequence[Category], relabel: np.ndarray) -> Self:
        unmatchable = self.without_area._replace(values=relabel[self.without_area.values])
        return replace(
            self, classes=tuple(classes), labels=relabel[self.labels], without_area=unmatchable
        )


def hide_unlabelled(image: Image.Image, split: Split, index: int) -> None:
    """Grey out ignored regions and crowds, whose objects would be taught as background."""
    rows = split.rows(index)
    hidden = np.vstack([split.regions_of(index), split.boxes[rows][split.crowd[rows]]])
    patch = split.patches.get(index)
    has_margin = patch is not None and not patch.is_masked
    if len(hidden) == 0 and not has_margin:
        return
    mask = patch.outside() if patch and has_margin else Image.new("1", image.size)
    for boxes, value in ((hidden, 1), (split.objects(index)[0], 0)):
        for corners in boxes.clip(0, image.size * 2).round().astype(int).tolist():
            mask.paste(value, corners)
    image.paste((BACKGROUND,) * 3, mask=mask)
