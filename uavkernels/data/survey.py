"""What `check-data` reports of a data set."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uavkernels.data.checks import Checked
from uavkernels.data.dataset import Split, hide_unlabelled
from uavkernels.data.drawing import Mark, draw_boxes
from uavkernels.data.formats.layout import LeftOut
from uavkernels.data.ground.showing import cut_for_showing, draw_overviews
from uavkernels.data.identical import identical_across
from uavkernels.data.splits import DataSet
from uavkernels.errors import InputError

SIZE_EDGES = (8, 16, 32, 96)  # Of the square root of a box's area, in pixels.
SIZE_NAMES = ("under 8", "8-16", "16-32", "32-96", "96 and over")
SAMPLE_COLUMNS, SAMPLE_ROWS, SAMPLE_SIDE = 3, 2, 640


@dataclass(frozen=True)
class Survey:
    """A data set with all its faults."""

    format: str
    splits: list[Checked]
    identical: list[list[str]]  # Groups of equal files that span splits.
    left_out: list[LeftOut]

    def report(self) -> dict[str, Any]:
        """Return what `check-data --json` prints."""
        by_split = {checked.split.name: _count(checked) for checked in self.splits}
        totals = ("images", "boxes", "dropped", "clipped", "ignored")
        return {
            "format": self.format,
            "protocol": self.splits[0].split.protocol,
            **{key: sum(counts[key] for counts in by_split.values()) for key in totals},
            "splits": by_split,
            "dropped_boxes": [row._asdict() for part in self.splits for row in part.dropped],
            "clipped_boxes": [row._asdict() for part in self.splits for row in part.clipped],
            "bad_images": [problem for part in self.splits for problem in part.bad_images],
            "identical_images": self.identical,
            "left_out": {group.what: list(map(str, group.files)) for group in self.left_out},
            "notes": [group.note() for group in self.left_out]
            + [note for part in self.splits for note in part.notes()],
        }

    def draw_sample(self) -> Image.Image | None:
        """Draw a few labelled images of each split as training sees them, if any can be read."""
        count = SAMPLE_COLUMNS * SAMPLE_ROWS
        pictures: list[Image.Image] = []
        for checked in self.splits:
            split, wanted = checked.split, -(-count // len(self.splits))
            if checked.scenes and checked.bad_images:
                continue
            if checked.scenes:
                with suppress(InputError):  # Ground that is not used may be damaged.
                    overviews = draw_overviews(checked, SAMPLE_SIDE, wanted // 2)
                    pictures, wanted = pictures + overviews, wanted - len(overviews)
                split = cut_for_showing(checked, SAMPLE_SIDE)
            labelled = np.flatnonzero(np.diff(split.starts))
            wanted = min(len(labelled), wanted)
            for index in np.random.default_rng(0).choice(labelled, wanted, replace=False):
                with suppress(InputError):  # The report lists it.
                    pictures.append(_draw(split, index))
        if not (pictures := pictures[:count]):
            return None
        columns, height = min(SAMPLE_COLUMNS, len(pictures)), max(p.height for p in pictures)
        sheet = Image.new("RGB", (columns * SAMPLE_SIDE, -(-len(pictures) // columns) * height))
        for place, picture in enumerate(pictures):
            sheet.paste(picture, (place % columns * SAMPLE_SIDE, place // columns * height))
        return sheet


def survey(
    data: str | os.PathLike[str], format: str | None = None, bands: Sequence[int] | None = None
) -> Survey:
    """Read every label and every image of a data set, or the labelled ground of its rasters."""
    dataset = DataSet(data, format, bands=bands)
    parts = list(dataset.parts.values())
    # A trainval that is train and val together would count everything twice.
    train, val, both = map(dataset.find, ("train", "val", "trainval"))
    if both and train and val:
        together = dataset.images_of(train) | dataset.images_of(val)
        if dataset.images_of(both) <= together:
            parts.remove(both)
    splits = list(map(dataset.check, parts))
    # Several splits may each have their own ground on one raster.
    photos = [own.split for own in splits if not own.scenes]
    identical = identical_across({split.name: split.paths.tolist() for split in photos})
    return Survey(dataset.format, splits, identical, dataset.left_out())


def _count(checked: Checked) -> dict[str, Any]:
    split = checked.split
    boxes, labels = split.boxes[~split.crowd], split.labels[~split.crowd]
    sizes = np.digitize(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)), SIZE_EDGES)
    by_class = np.bincount(labels, minlength=len(split.classes)).tolist()
    by_size = np.bincount(sizes, minlength=len(SIZE_NAMES)).tolist()
    rasters = [
        {
            "path": str(scene.raster.path),
            "metres_per_pixel": scene.raster.metres_per_pixel,
            "labelled_square_metres": scene.labelled.pixels * scene.raster.metres_per_pixel**2,
            "area_is_stated": scene.is_stated,
            "boxes": int(count),
        }
        for scene, count in zip(checked.scenes, np.diff(split.starts), strict=False)
    ]
    return {
        **({"rasters": rasters} if rasters else {}),
        "images": len(split),
        "boxes": len(boxes),
        "dropped": len(checked.dropped),
        "clipped": len(checked.clipped),
        "ignored": checked.ignored,
        "difficult": int(split.difficult.sum()),
        "empty_images": int((np.diff(split.starts) == 0).sum()),
        "classes": [
            {**category._asdict(), "boxes": count}
            for category, count in zip(split.classes, by_class, strict=True)
        ],
        "sizes": dict(zip(SIZE_NAMES, by_size, strict=True)),
    }


def _draw(split: Split, index: int) -> Image.Image:
    image = split.read_image(index)
    hide_unlabelled(image, split, index)
    small = ImageOps.contain(image, (SAMPLE_SIDE, SAMPLE_SIDE))
    boxes, labels = split.objects(index)
    boxes = boxes.clip(0, image.size * 2) * small.width / image.width
    marks = [
        Mark(box, split.classes[k].name, split.classes[k].id, k)
        for box, k in zip(boxes, labels, strict=True)
    ]
    return draw_boxes(small, marks)
