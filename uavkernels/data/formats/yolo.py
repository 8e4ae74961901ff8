"""YOLO: a text file of normalised boxes for each image, in a twin of the images' folder."""

import os
from contextlib import nullcontext, suppress
from functools import cache, partial, reduce
from pathlib import Path

import numpy as np

from uavkernels.data.dataset import Category
from uavkernels.data.formats.folders import (
    SPLIT_WORD,
    FilesByStem,
    child,
    entries,
    files_in,
    folders_near,
    holds,
    split_name,
)
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, Part, distinct, number_names
from uavkernels.data.formats.text import (
    bad_line,
    read_lines,
    read_rows,
    to_number,
    whole_numbers,
    wrong_length,
)
from uavkernels.data.formats.yolo_index import Index, locate, locate_splits, read_index
from uavkernels.data.images import SUFFIXES
from uavkernels.errors import InputError

COLUMNS = ("class", "centre x", "centre y", "width", "height")
CLASSES_FILE = "classes.txt"
MOST_CLASSES = 100_000
Classes = tuple[Category, ...] | None


def find(data: Path) -> list[Part]:
    files = [data] if data.is_file() else entries(data)
    files = [file for file in files if file.suffix.lower() in (".yaml", ".yml")]
    usual = [file for file in files if file.stem.lower() == "data"]
    indices = {}
    for file in usual or files:
        # Other programs' settings may lie beside a set of any format.
        with nullcontext() if usual or file == data else suppress(InputError):
            if index := read_index(file):
                indices[file] = index
    if len(indices) > 1:
        raise InputError(f"{data} holds {' and '.join(f.name for f in indices)}; give one of them")
    for file, index in indices.items():
        classes, has_points = _declared(file, index), index.kpt_shape is not None
        splits = locate_splits(file, index) or _twin_folders(file.parent)
        if "test" in splits and not any(map(_list_images, splits["test"])):
            del splits["test"]
        return [
            Part(name, file, partial(read, places, classes, has_points))
            for name, places in splits.items()
        ]
    return []


def find_without_index(data: Path) -> list[Part]:
    splits = _twin_folders(data)
    if not splits and child(data, CLASSES_FILE):  # labelImg keeps everything in one folder.
        splits = {split_name(data, data): [data]}
    lists = (child(folder, CLASSES_FILE) for folder in folders_near(data))
    file = next(filter(None, lists), None) if splits else None
    classes = None
    if file is not None:
        classes = _numbered(file, dict(enumerate(name for _, name in read_lines(file))))
    return [
        Part(name, places[0], partial(read, places, classes)) for name, places in splits.items()
    ]


def _twin_folders(root: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for folder in folders_near(root):
        if (images := child(folder, "images")) and holds(child(folder, "labels"), ".txt"):
            named = [path for path in entries(images) if SPLIT_WORD.fullmatch(path.name.lower())]
            for place in named or [images]:
                splits.setdefault(split_name(place if named else folder, root), []).append(place)
    return splits


def _declared(file: Path, index: Index) -> Classes:
    names = dict(enumerate(index.names)) if isinstance(index.names, list) else index.names
    if names is not None and index.nc not in (None, len(names)):
        raise InputError(f"{file}: nc is {index.nc}, but there are {len(names)} names")
    return None if names is None else _numbered(file, names)


def _numbered(file: Path, names: dict[int, str]) -> tuple[Category, ...]:
    return distinct(file, tuple(Category(*pair) for pair in sorted(names.items())))


def read(places: list[Path], classes: Classes, has_points: bool = False) -> Labels:
    @cache
    def labels_in(folder: Path) -> FilesByStem:
        return FilesByStem(_label_folder(folder), {".txt"})

    paths = list(dict.fromkeys(path for place in places for path in _list_images(place)))
    # Results name an image by its stem, and by its folder too where stems repeat.
    repeats = len({path.stem for path in paths}) < len(paths)
    root = os.path.commonpath(map(os.path.abspath, paths)) if repeats else None
    names: dict[str, int] = {}
    index_of = {category.id: index for index, category in enumerate(classes or ())}
    images = []
    for path in paths:
        file = labels_in(path.parent).find(path.stem, anywhere=False)
        lines, numbers, boxes = _read_boxes(file, has_points)
        if classes is None:
            labels = number_names(list(map(str, numbers)), names)
        else:
            labels = np.array([index_of.get(number, -1) for number in numbers.tolist()], dtype=int)
        for row in np.flatnonzero(labels < 0):
            raise bad_line(file or path, lines[row], f"class {numbers[row]} has no name")
        kinds = np.full(len(lines), Kind.OBJECT)
        name = os.path.relpath(path, root) if root else path.stem
        images.append(ImageLabels(path, name, file or path, lines, boxes, labels, kinds))

    # A missing label file means background, so one that is misnamed must not go unseen.
    folders = {path.parent for path in paths} if all(map(Path.is_dir, places)) else set()
    unused = {file for folder in folders for file in labels_in(folder).paths}
    strays = sorted(f for f in unused - {i.file for i in images} if f.name.lower() != CLASSES_FILE)
    notes = [f"{len(strays)} label files have no image; the first is {file}" for file in strays[:1]]
    return Labels(images, list(names) if classes is None else classes, normalised=True, notes=notes)


def _list_images(place: Path) -> list[Path]:
    if place.is_dir():
        return list(files_in(child(place, "images") or place, SUFFIXES))
    return [locate(place.parent, entry) or place.parent / entry for _, entry in read_lines(place)]


def _label_folder(images: Path) -> Path:
    parts = images.absolute().parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() == "images":
            twin = reduce(child, ("labels", *parts[depth + 1 :]), Path(*parts[:depth]))  # type: ignore[arg-type]
            return twin or images
    return images


def _read_boxes(file: Path | None, has_points: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lines, class numbers and corners. A polygon gives the box around it."""
    if file is None:
        return np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros((0, 4))
    lines, numbers, boxes = [], [], []
    for line, fields in read_rows(file):
        fields = fields[: len(COLUMNS)] if has_points else fields
        if len(fields) < len(COLUMNS) or len(fields) % 2 == 0:
            raise wrong_length(file, line, fields, COLUMNS)
        number, *shares = (to_number(file, line, field) for field in fields)
        if (largest := max(map(abs, shares))) >= 2:
            raise bad_line(file, line, f"{largest:g} is no share of the image's side, from 0 to 1")
        if len(shares) == 4:
            x, y, width, height = shares
            boxes.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
        else:
            boxes.append([side(shares[axis::2]) for side in (min, max) for axis in (0, 1)])
        lines.append(line)
        numbers.append(number)
    places = np.array(lines, dtype=int)
    classes = whole_numbers(file, places, np.array(numbers), "class", 0, MOST_CLASSES)
    return places, classes, np.array(boxes).reshape(-1, 4)
