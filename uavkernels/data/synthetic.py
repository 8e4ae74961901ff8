"""Made-up aerial scenes with exact labels, for the demo and the tests."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from uavkernels.errors import InputError

CLASSES = ("car", "truck", "person")
_SIDES = {"car": (22, 11), "truck": (38, 14), "person": (8, 8)}  # Length and breadth in pixels.
_OVERSAMPLING = 2

Box = list[float]


def _terrain(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Fields, crossed by two roads and dotted with trees that are no objects."""
    fields = random.normal(0, 14, (5, 5, 1)) + random.normal((95, 115, 70), 7, (5, 5, 3))
    image = Image.fromarray(fields.clip(0, 255).astype(np.uint8))
    image = image.resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    width, height = size
    for _ in range(width * height // 20_000):
        x, y, radius = random.uniform(0, width), random.uniform(0, height), random.uniform(8, 24)
        draw.ellipse(
            (x - radius, y - radius, x + radius, y + radius), (40, int(random.integers(65, 95)), 42)
        )
    left, right, top, bottom = random.uniform(0.15, 0.85, 4) * (height, height, width, width)
    for road in ((0, left, width, right), (top, 0, bottom, height)):
        draw.line(road, (88, 88, 92), 64)
        draw.line(road, (190, 190, 180), 2)
    return image


def _sprite(name: str, random: np.random.Generator) -> Image.Image:
    length, breadth = (_OVERSAMPLING * random.uniform(0.85, 1.2) * np.array(_SIDES[name])).astype(
        int
    )
    sprite = Image.new("RGBA", (length, breadth))
    draw = ImageDraw.Draw(sprite)
    paint = tuple(
        random.permutation([random.integers(170, 256), *random.integers(20, 256, 2)]).tolist()
    )
    right, bottom = length - 1, breadth - 1
    if name == "person":
        draw.ellipse((0, 0.15 * bottom, right, 0.85 * bottom), paint)
        draw.ellipse((0.3 * right, 0.3 * bottom, 0.7 * right, 0.7 * bottom), (35, 25, 20))
    elif name == "car":
        draw.rounded_rectangle((0, 0, right, bottom), breadth // 3, paint)
        for start, end in ((0.18, 0.28), (0.58, 0.72)):
            draw.rectangle((start * right, 2, end * right, bottom - 2), (25, 30, 40))
    else:
        draw.rectangle((0, 0, 0.72 * right, bottom), (225, 225, 220))
        draw.rounded_rectangle((0.76 * right, 1, right, bottom - 1), 4, paint)
    sprite = sprite.rotate(90 * random.integers(4) + random.normal(0, 10), expand=True)
    return sprite.crop(sprite.getbbox())


def draw_scene(
    size: tuple[int, int], random: np.random.Generator
) -> tuple[Image.Image, list[tuple[int, Box]]]:
    """A scene of (width, height), with each object's class index and (x, y, w, h)."""
    image = _terrain((size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING), random)
    taken = np.zeros(image.size[::-1], dtype=bool)
    objects = []
    for _ in range(2 + random.poisson(size[0] * size[1] / 7000)):
        label = int(random.integers(len(CLASSES)))
        sprite = _sprite(CLASSES[label], random)
        x, y = random.integers(0, np.subtract(image.size, sprite.size)).tolist()
        footprint = taken[y : y + sprite.height, x : x + sprite.width]
        if not footprint.any():
            footprint[:] = True
            image.paste(sprite, (x, y), sprite)
            objects.append((label, np.divide((x, y, *sprite.size), _OVERSAMPLING).tolist()))
    pixels = np.asarray(image.reduce(_OVERSAMPLING)) + random.normal(0, 3, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), objects


def write_synthetic_set(
    folder: Path, train: int = 160, val: int = 24, size: tuple[int, int] = (336, 336), seed: int = 0
) -> None:
    """Writes a COCO-format set of scenes of (width, height) into a new folder."""
    if folder.exists():
        raise InputError(f"{folder} already exists; choose another folder")
    (folder / "annotations").mkdir(parents=True)
    random = np.random.default_rng(seed)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    for split, count in (("train", train), ("val", val)):
        (folder / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for index in range(count):
            image, objects = draw_scene(size, random)
            name = f"{index:04}.jpg"
            image.save(folder / split / name, quality=92)
            images.append({"id": index, "file_name": name, "width": size[0], "height": size[1]})
            for label, box in objects:
                row = {"image_id": index, "category_id": label + 1, "bbox": box, "iscrowd": 0}
                annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **row})
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
