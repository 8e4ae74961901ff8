"""Checks labels against their images, and flattens them into a Split."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import Split
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, Part
from uavkernels.data.images import checked_size, stated_size
from uavkernels.errors import DataWarning, InputError

# Normalised labels are rounded, so a box on the image's edge may seem to cross it.
EDGE_TOLERANCE = 0.05  # Pixels.


class Finding(NamedTuple):
    where: str
    why: str


@dataclass(frozen=True)
class Checked:
    split: Split
    bad_images: list[str]
    dropped: list[Finding]
    clipped: list[Finding]
    ignored: int  # Crowds, ignored regions and objects of no class.
    notes: list[str]

    def accepted(self) -> Split:
        """The split, if it can be trained on or scored. What it lacks is warned of."""
        source, count = self.split.source, len(self.bad_images)
        if count:
            more = f" ({count - 1} more are bad too; check-data lists them)" if count > 1 else ""
            raise InputError(f"{self.bad_images[0]}{more}")
        if self.split.crowd.all():
            raise InputError(f"{source} labels no objects in its {self.split.name} split")
        notes = list(self.notes)
        if self.dropped:
            total = len(self.dropped) + len(self.split.boxes)
            notes.append(
                f"{source}: dropped {len(self.dropped)} of {total} boxes that have no area inside "
                f"their image; the first is {self.dropped[0].where}"
            )
        for note in notes:
            warnings.warn(note, DataWarning, stacklevel=3)
        return self.split


def _measure(image: ImageLabels, decode: bool) -> tuple[tuple[int, int], str | None]:
    """The image's size, which is (0, 0) if it cannot be known, and what is wrong with it."""
    if not decode and all(image.size):
        return image.size, None
    try:
        width, height = size = (checked_size if decode else stated_size)(image.path)
    except InputError as error:
        lister = "" if image.file == image.path else f"{image.file} lists a bad image: "
        return image.size, f"{lister}{error}"
    if (image.size[0] or width, image.size[1] or height) == size:
        return size, None
    return size, (
        f"{image.file} gives {image.size[0]}x{image.size[1]} for {image.path}, which is "
        f"{width}x{height} once upright by its EXIF tag; its boxes would be misplaced"
    )


def check_labels(part: Part, labels: Labels, decode: bool = True) -> Checked:
    """With `decode`, every image is read whole. Else only sizes that the labels lack are read."""
    images = labels.images
    assert isinstance(labels.classes, tuple)
    if not images:
        raise InputError(f"{part.source} lists no images in its {part.name} split")
    with ThreadPoolExecutor() as pool:
        measured, problems = zip(*pool.map(partial(_measure, decode=decode), images), strict=True)
    sizes = np.array(measured)
    image_of = np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
    places, boxes, classes, kinds = (
        np.concatenate([getattr(image, field) for image in images])
        for field in ("places", "boxes", "labels", "kinds")
    )
    if labels.normalised:
        boxes = boxes * np.tile(sizes.clip(1)[image_of], 2)
    low, high, bounds = boxes[:, :2], boxes[:, 2:], np.where(sizes > 0, sizes, np.inf)[image_of]
    stated = np.concatenate(
        [np.zeros(len(i.boxes)) if i.areas is None else i.areas for i in images]
    )
    areas = np.where(stated > 0, stated, (high - low).prod(1))

    has_class = kinds <= Kind.CROWD
    is_flat = has_class & (high <= low).any(1)
    kept = has_class & (np.minimum(high, bounds) > np.maximum(low, 0)).all(1)
    crosses = kept & ((low < -EDGE_TOLERANCE) | (high > bounds + EDGE_TOLERANCE)).any(1)

    def findings(which: np.ndarray, why: str) -> list[Finding]:
        return [
            Finding(f"{images[image_of[row]].file}, {labels.place.format(places[row])}", why)
            for row in np.flatnonzero(which)
        ]

    split = Split(
        name=part.name,
        source=Path(part.source),
        protocol=labels.protocol,
        classes=labels.classes,
        paths=np.array([str(image.path) for image in images]),
        ids=np.array([image.id for image in images]),
        sizes=sizes,
        starts=np.searchsorted(image_of[kept], np.arange(len(images) + 1)),
        boxes=boxes[kept],
        labels=classes[kept].astype(np.int64),
        areas=areas[kept],
        crowd=kinds[kept] == Kind.CROWD,
        difficult=kinds[kept] == Kind.DIFFICULT,
        regions=boxes[kinds == Kind.REGION],
        region_images=image_of[kinds == Kind.REGION],
    )
    return Checked(
        split,
        bad_images=list(filter(None, problems)),
        dropped=findings(is_flat, "has no area")
        + findings(has_class & ~kept & ~is_flat, "lies outside its image"),
        clipped=findings(crosses, "crosses its image's edge"),
        ignored=int((~has_class).sum() + split.crowd.sum()),
        notes=labels.notes,
    )
