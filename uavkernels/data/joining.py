"""Makes one split of several, whose classes are joined by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uavkernels.data.dataset import Category, Marks, Split
from uavkernels.data.formats.labels import join_classes

_PER_IMAGE = ("paths", "ids", "numeric_ids", "sizes")
_PER_OBJECT = ("boxes", "labels", "areas", "crowd", "difficult")


def all_classes(splits: Sequence[Split]) -> tuple[Category, ...]:
    """Return every class once, in the order met."""
    return join_classes([split.classes for split in splits])[0]


def join_splits(splits: Sequence[Split], classes: Sequence[Category]) -> Split:
    """Return the images of all splits, one split after another, labelled with these classes."""
    splits = [split.with_classes(classes) for split in splits]
    if len(splits) == 1:
        return splits[0]
    first_images = np.cumsum([0, *map(len, splits)])[:-1]
    first_rows = np.cumsum([0, *(len(split.boxes) for split in splits)])[:-1]

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(split, field) for split in splits])

    def marks(parts: list[Marks]) -> Marks:
        moved = [
            part._replace(images=part.images + first)
            for part, first in zip(parts, first_images, strict=True)
        ]
        return Marks(*map(np.concatenate, zip(*moved, strict=True)))

    rows = list(zip(splits, first_rows, strict=True))
    protocols = {split.protocol for split in splits}
    return replace(
        splits[0],
        protocol=protocols.pop() if len(protocols) == 1 else "coco",
        starts=np.concatenate([[0], *(split.starts[1:] + first for split, first in rows)]),
        stated_rows=np.concatenate([split.stated_rows + first for split, first in rows]),
        patches={
            int(first) + index: patch
            for split, first in zip(splits, first_images, strict=True)
            for index, patch in split.patches.items()
        },
        resolution=next((split.resolution for split in splits if split.resolution), None),
        regions=marks([split.regions for split in splits]),
        without_area=marks([split.without_area for split in splits]),
        **{field: joined(field) for field in (*_PER_IMAGE, *_PER_OBJECT)},  # type: ignore[arg-type]
    )
