"""Reads detections from our own file, a COCO result list, or a VisDrone or DOTA submission."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict

from uavkernels.data.boxes import from_corner_and_sides
from uavkernels.data.dataset import NO_DETECTIONS, Category, DetectionArrays, Split, pair_classes
from uavkernels.data.formats import coco, visdrone
from uavkernels.data.formats.labels import rows_by_image
from uavkernels.data.formats.text import read_json, read_rows, read_table, to_number, wrong_length
from uavkernels.data.ground.detections import to_patches, whole_rasters
from uavkernels.data.names import folded
from uavkernels.data.own_files import DETECTIONS_FILE
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import walk_files
from uavkernels.metrics.predictions_file import read_predictions

DOTA_PREFIX = "Task2_"
_DOTA_COLUMNS = ("image", "score", "xmin", "ymin", "xmax", "ymax")


@with_config(ConfigDict(allow_inf_nan=False))
class _Result(TypedDict):
    image_id: coco.Id
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


def read_detections(
    path: Path, split: Split, class_map: Mapping[str, str] | None = None
) -> list[DetectionArrays]:
    """Return the detections in each of the split's images, in the order they were written.

    Their labels are those of the split once it is renamed by `class_map`.
    """
    if split.patches:
        return to_patches(split, read_detections(path, whole_rasters(split), class_map))
    renamed, relabel = split.renamed(class_map or {})
    if (path / DETECTIONS_FILE).is_file():
        path = path / DETECTIONS_FILE
    if path.suffix.lower() == ".jsonl":  # It has the model's names, and the others the data set's.
        return read_predictions(path, renamed)
    relabel = np.append(relabel, -1)  # A detection of no class stays so.
    return [own._replace(labels=relabel[own.labels]) for own in _read_results(path, split)]


def _read_results(path: Path, split: Split) -> list[DetectionArrays]:
    if not path.is_dir():
        return _read_coco(path, split)
    files = list(walk_files(path, {".txt"}))
    if not files:
        raise InputError(f"{path} holds no .txt files of VisDrone's or DOTA's results")
    by_class = [file for file in files if folded(file.name).startswith(folded(DOTA_PREFIX))]
    return _read_dota(by_class, split) if by_class else _read_visdrone(path, files, split)


def _image_finder(names: Iterable[str], split: Split) -> Callable[[str, object], int]:
    """Return a function from an image's name, and where that stands, to its index.

    The exact name wins. Else letter case does not matter, 7 names 007, and a/7 names 7.
    """

    def loosely(name: str) -> str:
        return name.lstrip("0") if name.isdecimal() else folded(name)

    indices: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        indices["exact", name].append(index)
        indices["loose", loosely(name)].append(index)

    def find(name: str, where: object) -> int:
        keys = ("exact", name), ("loose", loosely(name)), ("exact", name.rpartition("/")[2])
        found = next((indices[key] for key in keys if key in indices), [])
        if len(found) != 1:
            problem = "several images" if found else "no image"
            raise InputError(f"{where}: {name!r} names {problem} of the {split.name} split")
        return found[0]

    return find


def _stems(split: Split) -> list[str]:
    return [Path(path).stem for path in split.paths]


def _by_image(images: list[int], found: DetectionArrays, split: Split) -> list[DetectionArrays]:
    return [found.take(rows) for rows in rows_by_image(np.array(images, dtype=int), len(split))]


def _read_coco(file: Path, split: Split) -> list[DetectionArrays]:
    rows = read_json(file, TypeAdapter(list[_Result]), "a COCO result list")
    find = _image_finder(split.ids.tolist(), split)
    image_of = {name: find(str(name), file) for name in dict.fromkeys(r["image_id"] for r in rows)}
    label_of = {category.id: label for label, category in enumerate(split.classes)}
    labels = np.array([label_of.get(row["category_id"], -1) for row in rows], dtype=int)
    if (labels < 0).any():
        place = labels.argmin()
        known = ", ".join(f"{id} {name}" for id, name in split.classes[:20])
        raise InputError(
            f"{file}: result [{place}] has category_id {rows[place]['category_id']}, "
            f"but the data set's are {known}"
        )
    boxes = from_corner_and_sides(np.array([row["bbox"] for row in rows]).reshape(-1, 4))
    found = DetectionArrays(boxes, np.array([row["score"] for row in rows]), labels)
    return _by_image([image_of[row["image_id"]] for row in rows], found, split)


def _read_visdrone(folder: Path, files: list[Path], split: Split) -> list[DetectionArrays]:
    by_name = pair_classes(visdrone.CLASSES, split.classes)
    if (by_name < 0).all():
        raise InputError(f"{folder} holds VisDrone's results, but {split.source} has other classes")
    label_of, find = np.array([-1, *by_name, -1]), _image_finder(_stems(split), split)
    found: dict[int, DetectionArrays] = {}
    for file in files:
        if (image := find(file.stem, file)) in found:
            raise InputError(f"{file}: {folder} holds another file for that image")
        lines, table = read_table(file, visdrone.COLUMNS)
        labels = label_of[visdrone.class_numbers(file, lines, table)]
        found[image] = DetectionArrays(from_corner_and_sides(table[:, :4]), table[:, 4], labels)
    if absent := len(split) - len(found):
        message = f"{folder} has no file for {absent} images, which count as having no detections"
        warnings.warn(message, DataWarning, stacklevel=2)
    return [found.get(image, NO_DETECTIONS) for image in range(len(split))]


def _read_dota(files: list[Path], split: Split) -> list[DetectionArrays]:
    find, names = _image_finder(_stems(split), split), [f.stem[len(DOTA_PREFIX) :] for f in files]
    file_labels = pair_classes([Category(0, name) for name in names], split.classes)
    for label in np.setdiff1d(split.labels, file_labels):
        message = f"there is no {DOTA_PREFIX}{split.classes[label].name}.txt, so its AP is 0"
        warnings.warn(message, DataWarning, stacklevel=2)
    images, numbers, labels = [], [], []
    for file, label in zip(files, file_labels, strict=True):
        if label >= 0 and (file_labels == label).sum() > 1:
            raise InputError(f"{file}: the folder holds another file for that class")
        for line, fields in read_rows(file):
            if len(fields) != len(_DOTA_COLUMNS):
                raise wrong_length(file, line, fields, _DOTA_COLUMNS)
            numbers += [to_number(file, line, field) for field in fields[1:]]
            images.append(find(fields[0], f"{file}, line {line}"))
            labels.append(label)
    table = np.array(numbers).reshape(-1, 5)
    return _by_image(
        images, DetectionArrays(table[:, 1:], table[:, 0], np.array(labels, dtype=int)), split
    )
