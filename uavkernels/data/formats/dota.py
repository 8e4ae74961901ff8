"""DOTA: a text file of quadrilaterals for each scene. We take the box around each."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from uavkernels.data.formats.folders import (
    child,
    entries,
    folders_near,
    holds,
    note_unlabelled,
    pair_with_images,
    split_name,
)
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, Part, number_names
from uavkernels.data.formats.text import bad_line, read_rows, read_text, to_number, wrong_length
from uavkernels.errors import InputError
from uavkernels.files import walk_files

COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "class", "difficult")
NEW_IN_1_5 = "container-crane"
_NAMED_1_5 = re.compile(r"(?i)dota[-_ ]?v?1[._]?5")


def find(data: Path, version: str | None = None) -> list[Part]:
    """`version` is "1.0" or "1.5". By default the folders' names or the classes tell."""
    found = []
    for folder in folders_near(data):
        images = child(folder, "images")
        versions = [
            path
            for path in (entries(folder) if images else [])
            if path.name.lower().startswith("labeltxt") and holds(path, ".txt")
        ]
        if version is None and len({"1.5" in path.name for path in versions}) > 1:
            raise InputError(
                f"{folder} has labels of two versions; choose with --format dota-1.0 or dota-1.5"
            )
        if images and versions:
            labels = max(versions, key=lambda path: ("1.5" in path.name) == (version == "1.5"))
            found.append((split_name(folder, data), labels, images))

    @cache
    def is_1_5() -> bool:
        return version == "1.5" if version else any(_shows_1_5(labels) for _, labels, _ in found)

    return [
        Part(name, labels, partial(read, labels, images, is_1_5)) for name, labels, images in found
    ]


def _shows_1_5(labels: Path) -> bool:
    if "1.5" in labels.name or any(map(_NAMED_1_5.search, labels.resolve().parts)):
        return True
    return any(NEW_IN_1_5 in read_text(file).lower() for file in walk_files(labels, {".txt"}))


def read(labels: Path, images: Path, is_1_5: Callable[[], bool]) -> Labels:
    # The download has a second folder, with the same objects as horizontal boxes.
    files = sorted(walk_files(labels, {".txt"}), key=lambda file: "task2" in str(file).lower())
    twins = {file.parent for file in files if file.name == files[0].name} - {files[0].parent}
    files = [file for file in files if file.parent not in twins]
    pairs, unlabelled = pair_with_images(files, labels, images)
    names: dict[str, int] = {}
    scenes = [_read_scene(file, image, names) for file, image, _ in pairs]
    for scene in scenes if is_1_5() else ():
        scene.kinds[:] = Kind.OBJECT  # That benchmark scores difficult objects too.
    return Labels(scenes, list(names), "dota", notes=note_unlabelled(unlabelled))


def _read_scene(file: Path, image: Path, met: dict[str, int]) -> ImageLabels:
    lines, corners, names, difficult = [], [], [], []
    for line, fields in read_rows(file):
        if fields[0].lower().startswith(("imagesource", "gsd", "acquisition")):
            continue
        if len(fields) not in (9, 10):
            raise wrong_length(file, line, fields, COLUMNS)
        corners.append([to_number(file, line, field) for field in fields[:8]])
        if len(fields) == 9 and not any(map(str.isalpha, fields[8])):
            raise bad_line(file, line, f"the class is {fields[8]!r}, so a field is missing")
        lines.append(line)
        names.append(fields[8])
        difficult.append(len(fields) == 10 and to_number(file, line, fields[9]) != 0)
    points = np.array(corners).reshape(-1, 4, 2)
    boxes = np.hstack([points.min(1), points.max(1)])
    kinds = np.where(difficult, Kind.DIFFICULT, Kind.OBJECT)
    return ImageLabels(
        image, file.stem, file, np.array(lines, dtype=int), boxes, number_names(names, met), kinds
    )
