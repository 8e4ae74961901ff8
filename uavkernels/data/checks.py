"""Checks labels against their images, and flattens them into a Split."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from uavkernels.data.dataset import Marks, Split
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels
from uavkernels.data.formats.layout import Part
from uavkernels.data.images import checked_size, stated_size
from uavkernels.data.sharing import Share, alone, map_files
from uavkernels.errors import DataWarning, InputError

if TYPE_CHECKING:
    from uavkernels.data.ground.scene import Scene

# Normalised labels are rounded, so a box on the image's edge may seem to cross it.
EDGE_TOLERANCE = 0.05  # Pixels.
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")


class Finding(NamedTuple):
    """A row that was not taken as it stands."""

    where: str
    why: str


@dataclass(frozen=True)
class Checked:
    """A split, with what was wrong with its labels and images."""

    split: Split
    bad_images: list[str]
    without_area: list[Finding]
    repeated: list[Finding]
    clipped: list[Finding]
    ignored: int  # Crowds, ignored regions and objects of no class.
    remarks: Sequence[str] = ()
    scenes: Sequence["Scene"] = ()  # One for each image, if those are rasters.
    off_the_ground: Sequence[Finding] = ()  # On no data, or outside the labelled area.

    @property
    def dropped(self) -> list[Finding]:
        """The rows that gave no box."""
        return [*self.without_area, *self.repeated, *self.off_the_ground]

    def notes(self) -> list[str]:
        """Return a line for each kind of row that was dropped, and the remarks."""
        total = len(self.dropped) + len(self.split.boxes)
        kinds = {
            "have no area inside their image": self.without_area,
            "are repeated rows": self.repeated,
            "lie on no data, or outside the labelled area": self.off_the_ground,
        }
        dropped = [
            f"{self.split.source}: dropped {len(rows)} of {total} boxes that {why}; "
            f"the first is {rows[0].where}"
            for why, rows in kinds.items()
            if rows
        ]
        return [*dropped, *self.remarks]

    def accepted(self) -> Split:
        """Return the split if it can be trained on or scored, and warn of what it lacks."""
        source, count = self.split.source, len(self.bad_images)
        if count:
            more = f" ({count - 1} more are bad too; check-data lists them)" if count > 1 else ""
            raise InputError(f"{self.bad_images[0]}{more}")
        if self.split.crowd.all():
            raise InputError(f"{source} labels no objects in its {self.split.name} split")
        for note in self.notes():
            warnings.warn(note, DataWarning, stacklevel=3)
        return self.split


def _measure(image: ImageLabels, part: Part, decode: bool) -> tuple[tuple[int, int], str | None]:
    """Return the image's size, or (0, 0) if it cannot be known, and what is wrong with it."""
    if not decode and all(image.size):
        return image.size, None
    try:
        width, height = size = (checked_size if decode else stated_size)(image.path)
    except InputError as error:
        lister = part.source if image.file == image.path else image.file
        return image.size, f"{lister} lists a bad image: {error}"
    if (image.size[0] or width, image.size[1] or height) == size:
        return size, None
    return size, (
        f"{image.file} gives {image.size[0]}x{image.size[1]} for {image.path}, which is "
        f"{width}x{height} once upright by its EXIF tag; its boxes would be misplaced"
    )


def _image_ids(images: list[ImageLabels]) -> tuple[list[str], list[bool]]:
    """Return what result files call each image, and whether they write that as a number.

    That is its stated id, else its name less the suffix, and its path where those repeat.
    """
    ids = [image.path.stem if image.id is None else str(image.id) for image in images]
    if len(set(ids)) < len(ids):
        paths = [os.path.abspath(image.path) for image in images]
        top = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [os.path.relpath(path, top) for path in paths], [False] * len(ids)
    are_numbers = [
        not isinstance(image.id, str) and _WHOLE_NUMBER.fullmatch(name) is not None
        for image, name in zip(images, ids, strict=True)
    ]
    return ids, are_numbers


def _first_equal_rows(table: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row that equals it."""
    rows = np.ascontiguousarray(table).view((np.void, table.itemsize * table.shape[1]))
    _, firsts, groups = np.unique(rows.ravel(), return_index=True, return_inverse=True)
    return firsts[groups]


def check_labels(part: Part, labels: Labels, decode: bool = True, share: Share = alone) -> Checked:
    """Flatten a split's labels, and drop the rows that can't be used.

    With `decode`, every image is read whole. Else only sizes that the labels lack are read.
    """
    images = labels.images
    assert isinstance(labels.classes, tuple)
    if not images:
        raise InputError(f"{part.source} lists no images in its {part.name} split")
    measure = partial(_measure, part=part, decode=decode)
    measured, problems = zip(*map_files(measure, images, share), strict=True)
    sizes = np.array(measured)
    image_of = np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
    boxes, classes, kinds = (
        np.concatenate([getattr(image, field) for image in images])
        for field in ("boxes", "labels", "kinds")
    )
    classes = classes.astype(np.int64)
    if labels.normalised:
        boxes = boxes * np.tile(sizes.clip(1)[image_of], 2)
    low, high, bounds = boxes[:, :2], boxes[:, 2:], np.where(sizes > 0, sizes, np.inf)[image_of]
    stated = np.concatenate(
        [np.zeros(len(i.boxes)) if i.areas is None else i.areas for i in images]
    )
    areas = np.where(stated > 0, stated, (high - low).prod(1))

    has_class = kinds <= Kind.CROWD
    is_flat = has_class & (high <= low).any(1)
    has_area = has_class & (np.minimum(high, bounds) > np.maximum(low, 0)).all(1)
    first_equal = _first_equal_rows(np.column_stack([image_of, boxes, classes, kinds]))
    kept = has_area & (first_equal == np.arange(len(boxes)))
    crosses = kept & ((low < -EDGE_TOLERANCE) | (high > bounds + EDGE_TOLERANCE)).any(1)
    is_region = (kinds == Kind.REGION) | (kinds == Kind.DONT_CARE)

    def findings(which: np.ndarray, why: str) -> list[Finding]:
        rows = np.flatnonzero(which)
        own_rows = rows - np.searchsorted(image_of, image_of[rows])
        return [
            Finding(labels.where(images[image], row), why)
            for image, row in zip(image_of[rows], own_rows, strict=True)
        ]

    def marks(which: np.ndarray, values: np.ndarray) -> Marks:
        return Marks(image_of[which], boxes[which], values[which])

    ids, are_numbers = _image_ids(images)
    split = Split(
        name=part.name,
        source=Path(part.source),
        protocol=labels.protocol,
        classes=labels.classes,
        paths=np.array([str(image.path) for image in images]),
        ids=np.array(ids),
        numeric_ids=np.array(are_numbers),
        sizes=sizes,
        starts=np.searchsorted(image_of[kept], np.arange(len(images) + 1)),
        boxes=boxes[kept],
        labels=classes[kept],
        areas=areas[kept],
        crowd=kinds[kept] == Kind.CROWD,
        difficult=kinds[kept] == Kind.DIFFICULT,
        stated_rows=(kept.cumsum() - 1)[first_equal[has_area]],
        regions=marks(is_region, kinds == Kind.DONT_CARE),
        without_area=marks(has_class & ~has_area, classes),
    )
    return Checked(
        split,
        bad_images=list(filter(None, problems)),
        without_area=findings(is_flat, "has no area")
        + findings(has_class & ~has_area & ~is_flat, "lies outside its image"),
        repeated=findings(has_area & ~kept, "is a repeated row"),
        clipped=findings(crosses, "crosses its image's edge"),
        ignored=int((~has_class).sum() + split.crowd.sum()),
    )
