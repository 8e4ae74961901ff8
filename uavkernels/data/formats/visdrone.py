"""VisDrone-DET: a text file for each image."""

from functools import partial
from pathlib import Path

import numpy as np

from uavkernels.data.dataset import Category
from uavkernels.data.formats.folders import (
    child,
    entries,
    folders_near,
    holds,
    note_unlabelled,
    pair_with_images,
    split_name,
)
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, Part, from_corner_and_sides
from uavkernels.data.formats.text import read_table, whole_numbers
from uavkernels.files import walk_files

_NAMES = "pedestrian people bicycle car van truck tricycle awning-tricycle bus motor"
CLASSES = tuple(Category(*pair) for pair in enumerate(_NAMES.split(), start=1))
COLUMNS = ("left", "top", "width", "height", "score", "class", "truncation", "occlusion")
IGNORED_REGION, OTHERS = 0, 11


def find(data: Path) -> list[Part]:
    return [
        Part(split_name(folder, data), labels, partial(read, labels, folder))
        for folder in folders_near(data)
        if (labels := child(folder, "annotations"))
        and holds(labels, ".txt")
        and not holds(labels, ".xml")  # Then the text is VOC's list of classes.
    ]


def find_bare(data: Path) -> list[Part]:
    """A folder of label files alone, which nothing but their rows marks as VisDrone's."""
    if not any(file.suffix.lower() == ".txt" for file in entries(data)):
        return []
    beside = data.resolve().parent if data.resolve().name.lower() == "annotations" else data
    return [Part(split_name(beside, beside), data, partial(read, data, beside))]


def read_rows(file: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The lines, boxes, scores and class numbers of a file of labels or of results."""
    lines, table = read_table(file, COLUMNS)
    numbers = whole_numbers(file, lines, table[:, 5], "class", IGNORED_REGION, OTHERS)
    return lines, from_corner_and_sides(table[:, :4]), table[:, 4], numbers


def read(labels: Path, folder: Path) -> Labels:
    files = walk_files(labels, {".txt"})
    pairs, unlabelled = pair_with_images(files, labels, child(folder, "images") or folder)
    images = []
    for file, image, stem in pairs:
        lines, boxes, scores, numbers = read_rows(file)
        kinds = np.where(scores == 0, Kind.CROWD, Kind.OBJECT)
        kinds[numbers == IGNORED_REGION], kinds[numbers == OTHERS] = Kind.REGION, Kind.OTHER
        images.append(ImageLabels(image, stem, file, lines, boxes, numbers - 1, kinds))
    return Labels(images, CLASSES, "visdrone", notes=note_unlabelled(unlabelled))
