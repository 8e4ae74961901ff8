"""Writes data sets a file at a time, and reads them back in a form that is easy to compare."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

from uavkernels.data.survey import survey

from .writers import HEIGHT, WIDTH, as_sides, save, voc_file

_picture = io.BytesIO()
Image.new("L", (WIDTH, HEIGHT)).save(_picture, "PNG")
PER_IMAGE = ["yolo", "voc", "dota", "visdrone"]
each_format = pytest.mark.parametrize("format", PER_IMAGE)


def image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_picture.getvalue())
    return path


def label(format, stem, left):
    """Labels one 16 by 24 box, which is known by its left edge."""
    if format == "voc":
        voc_file(Path(f"{stem}.xml"), [("car", (left, 12, left + 16, 36))])
        return Path(f"{stem}.xml")
    rows = {
        "yolo": f"0 {(left + 8) / WIDTH} 0.25 0.1 0.25",
        "dota": f"{left} 12 {left + 16} 12 {left + 16} 36 {left} 36 car 0",
        "visdrone": f"{left},12,16,24,1,4,0,0",
    }
    save(Path(f"{stem}.txt"), rows[format])
    return Path(f"{stem}.txt")


def coco_file(file, lefts, category=(1, "car")):
    """`lefts` are by the images' stated names."""
    content = {
        "images": [{"id": id, "file_name": name} for id, name in enumerate(lefts)],
        "annotations": [
            {"image_id": id, "category_id": category[0], "bbox": as_sides((x, 12, x + 16, 36))}
            for id, x in enumerate(lefts.values())
        ],
        "categories": [{"id": category[0], "name": category[1]}],
    }
    save(file, json.dumps(content))


def pair(format, root, stem, left, images="images", labels="labels"):
    return image(root / images / f"{stem}.png"), label(format, root / labels / stem, left)


def lefts_of(split):
    return {
        Path(path): split.objects(index)[0][:, 0].round().tolist()
        for index, path in enumerate(split.paths)
    }


def boxes_by_split(data, format=None):
    return {
        checked.split.name: sorted(checked.split.boxes[:, 0].round().tolist())
        for checked in survey(data, format).splits
    }


def notes_of(data):
    return " ".join(survey(data).report()["notes"])
