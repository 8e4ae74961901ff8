"""COCO: one JSON file for each split. AI-TOD, HIT-UAV and most labelling tools write it."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from uavkernels.data.boxes import around_rotated, from_corner_and_sides
from uavkernels.data.dataset import Category
from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.labels import (
    ImageLabels,
    Kind,
    Labels,
    distinct,
    join_classes,
    rows_by_image,
)
from uavkernels.data.formats.text import read_json
from uavkernels.data.names import folded
from uavkernels.errors import DataWarning, InputError

AITOD_CLASSES = {
    *("airplane", "bridge", "storage-tank", "ship"),
    *("swimming-pool", "vehicle", "person", "wind-mill"),
}

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Id = int | str


class _Image(TypedDict):
    id: Id
    file_name: Annotated[str, Field(validation_alias=AliasChoices("file_name", "filename"))]
    width: NotRequired[int | None]
    height: NotRequired[int | None]


@with_config(ConfigDict(allow_inf_nan=False))
class _Attributes(TypedDict):
    rotation: NotRequired[float | None]  # CVAT's, in degrees about the box's centre.


@with_config(ConfigDict(allow_inf_nan=False))
class _Annotation(TypedDict):
    id: NotRequired[Id | None]
    image_id: Id
    category_id: int
    bbox: tuple[float, float, float, float]
    area: NotRequired[float | None]
    iscrowd: NotRequired[bool | None]
    attributes: NotRequired[_Attributes | list[Any] | str | None]


class _Category(TypedDict):
    id: int
    name: _Text
    supercategory: NotRequired[_Text | None]


class _File(TypedDict):
    images: list[_Image]
    annotations: Annotated[
        list[_Annotation], Field(validation_alias=AliasChoices("annotations", "annotation"))
    ]
    categories: list[_Category]


_FILE = TypeAdapter(_File)


def read(files: dict[Path, str], finder: ImageFinder) -> Labels:
    """Read the files of one split. Each comes with the split in which to look for its images."""
    pieces = [_read_file(file, split, finder) for file, split in files.items()]
    classes, indices = join_classes([own_classes for _, own_classes in pieces])
    images = [
        image._replace(labels=relabel[image.labels])
        for (own_images, _), relabel in zip(pieces, indices, strict=True)
        for image in own_images
    ]
    first_entry: dict[Path, ImageLabels] = {}
    for image in images:
        first = first_entry.setdefault(image.path, image)
        if first.file != image.file:
            raise InputError(
                f"both {first.file} and {image.file} label {image.path}; give the one that you mean"
            )
    is_aitod = {folded(category.name) for category in classes} == AITOD_CLASSES
    return Labels(images, classes, "aitod" if is_aitod else "coco", place="annotations[{}]")


def _read_file(
    file: Path, split: str, finder: ImageFinder
) -> tuple[list[ImageLabels], tuple[Category, ...]]:
    content = read_json(file, _FILE, "valid COCO")
    images, annotations = content["images"], content["annotations"]
    for key in ("images", "categories"):
        counts = Counter(str(item["id"]) for item in content[key])
        if len(counts) < len(content[key]):
            repeated, count = counts.most_common(1)[0]
            raise InputError(f"{file}: {count} {key} have the id {repeated}")
    classes = _classes(file, content)
    image_of = _indices(file, annotations, "image_id", [image["id"] for image in images])
    labels = _indices(file, annotations, "category_id", [category.id for category in classes])
    stated = np.array([annotation["bbox"] for annotation in annotations]).reshape(-1, 4)
    areas = np.array([row.get("area") or row["bbox"][2] * row["bbox"][3] for row in annotations])
    kinds = np.where([bool(row.get("iscrowd")) for row in annotations], Kind.CROWD, Kind.OBJECT)
    boxes = around_rotated(from_corner_and_sides(stated), np.array([*map(_rotation, annotations)]))

    names = [image["file_name"].replace("\\", "/") for image in images]
    found = finder.find_named(file, names, split, is_list=False)
    _check_repeats(file, names, found)
    # A missing image is reported as lying with the others.
    root = finder.index.root
    usual = next((path.parent for path in found if path), root / split)
    by_image = [
        ImageLabels(
            path or (root if "/" in name else usual) / name,
            file,
            rows,
            boxes[rows],
            labels[rows],
            kinds[rows],
            (image.get("width") or 0, image.get("height") or 0),
            areas[rows],
            image["id"],
        )
        for image, name, path, rows in zip(
            images, names, found, rows_by_image(image_of, len(images)), strict=True
        )
    ]
    return by_image, classes


def _check_repeats(file: Path, names: list[str], found: list[Path | None]) -> None:
    """Refuse two names that were matched to one image, and mention a name that is listed twice."""
    first_names: dict[Path, str] = {}
    for name, image in zip(names, found, strict=True):
        if image is not None and (first := first_names.setdefault(image, name)) != name:
            raise InputError(f"{file}: both {first} and {name} could be {image}; mend their paths")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        warnings.warn(
            f"{file} lists {len(repeated)} images more than once, and each entry counts as an "
            f"image with its own boxes; the first is {repeated[0]}",
            DataWarning,
            stacklevel=2,
        )


def _rotation(annotation: _Annotation) -> float:
    attributes = annotation.get("attributes")
    return (attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0


def _classes(file: Path, content: _File) -> tuple[Category, ...]:
    used = {annotation["category_id"] for annotation in content["annotations"]}
    categories = sorted(content["categories"], key=lambda category: category["id"])
    # Roboflow adds an unused parent category, which may share a real one's name.
    parents = {category.get("supercategory") for category in categories if category["id"] in used}
    parents |= {category["name"] for category in categories if category["id"] in used}
    classes = tuple(
        Category(category["id"], category["name"])
        for category in categories
        if category["id"] in used or category["name"] not in parents
    )
    return distinct(file, classes)


def _indices(
    file: Path, annotations: list[_Annotation], key: str, declared: list[Id]
) -> np.ndarray:
    """Return the place among `declared` of each annotation's id. 7 also stands for "007"."""
    index_of = {str(identity): index for index, identity in enumerate(declared)}
    for text, index in list(index_of.items()):
        if text.isdecimal():
            index_of.setdefault(text.lstrip("0") or "0", index)
    indices = np.array([index_of.get(str(row.get(key)), -1) for row in annotations], dtype=np.int64)
    if (indices < 0).any():
        row = int(indices.argmin())
        identity = annotations[row].get("id")
        raise InputError(
            f"{file}: annotations[{row}]{'' if identity is None else f' (id {identity})'} has "
            f"{key} {annotations[row].get(key)!r}, which the file does not declare"
        )
    return indices
