"""Finds and reads COCO-format labels."""

import json
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, NotRequired

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from uavkernels.data.dataset import Category, Split
from uavkernels.data.images import checked_size
from uavkernels.errors import DataWarning, InputError
from uavkernels.settings import first_problem

ROBOFLOW_NAME = "_annotations.coco.json"
_SPLIT_NAMES = {
    "train": ("train", "train2017", "train2014", "training"),
    "val": ("val", "valid", "val2017", "val2014", "validation"),
}

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]
_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # So that 1, 1.0 and "1" are one id.


class _Image(TypedDict):
    id: _Id
    file_name: str
    width: NotRequired[int | None]
    height: NotRequired[int | None]


@with_config(ConfigDict(allow_inf_nan=False))
class _Annotation(TypedDict):
    id: NotRequired[_Id | None]
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, float, float]
    area: NotRequired[float | None]
    iscrowd: NotRequired[bool | None]


class _Category(TypedDict):
    id: int
    name: _Text
    supercategory: NotRequired[_Text | None]


class _File(TypedDict):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


_FILE = TypeAdapter(_File)


def read_split(data: Path, name: str | None = None) -> Split:
    """A split of the set whose folder or label file is `data`: by default that file, else val."""
    return read_coco(_locate(data, name))


def read_training_splits(data: Path) -> tuple[Split, Split]:
    """Train, for which a label file stands, and val with the same classes."""
    train, val = _locate(data, None if data.is_file() else "train"), _locate(data, "val")
    if train.resolve() == val.resolve():
        raise InputError(f"{data} is the val split; give the data set's folder")
    training = read_coco(train)
    return training, read_coco(val).with_classes(training.classes)


def _split_name(file: Path) -> str:
    if file.name == ROBOFLOW_NAME:
        return file.resolve().parent.name
    return file.stem.removeprefix("instances_")


def _root(file: Path) -> Path:
    folder = file.absolute().parent
    return folder.parent if file.name == ROBOFLOW_NAME or folder.name == "annotations" else folder


def _locate(data: Path, name: str | None) -> Path:
    if not data.exists():
        raise InputError(f"{data}: there is no such file or folder")
    if data.is_file() and name in (None, _split_name(data)):
        return data
    root = _root(data) if data.is_file() else data
    found = [*root.glob("annotations/instances_*.json"), *root.glob(f"*/{ROBOFLOW_NAME}")]
    if not found:
        raise InputError(
            f"{root} holds no COCO splits: annotations/instances_<split>.json, "
            f"or <split>/{ROBOFLOW_NAME}"
        )
    by_name = {_split_name(file).lower(): file for file in sorted(found)}
    wanted = (name or "val").lower()
    for alias in _SPLIT_NAMES.get(wanted, (wanted,)):
        if alias in by_name:
            return by_name[alias]
    raise InputError(f"{root} has no {wanted} split, only {', '.join(by_name)}")


def read_coco(file: Path) -> Split:
    """Checks every label, and that every image decodes to the size that the labels assume."""
    content = _parse(file)
    images, annotations = content["images"], content["annotations"]
    for key in ("images", "categories"):
        for repeated, count in Counter(item["id"] for item in content[key]).most_common(1):
            if count > 1:
                raise InputError(f"{file}: {count} {key} have the id {repeated!r}")
    classes = _classes(file, content)
    image_of = _indices(file, annotations, "image_id", [image["id"] for image in images])
    labels = _indices(file, annotations, "category_id", [category.id for category in classes])
    paths, sizes = _find_images(file, images)

    boxes = np.array([annotation["bbox"] for annotation in annotations]).reshape(-1, 4)
    stated = np.array([annotation.get("area") or 0.0 for annotation in annotations])
    areas = np.where(stated > 0, stated, boxes[:, 2] * boxes[:, 3])
    crowd = np.array([bool(annotation.get("iscrowd")) for annotation in annotations], dtype=bool)
    boxes[:, 2:] += boxes[:, :2]
    has_area = (np.minimum(boxes[:, 2:], sizes[image_of]) > np.maximum(boxes[:, :2], 0)).all(1)
    if not (has_area & ~crowd).any():
        raise InputError(f"{file} labels no objects")
    if not has_area.all():
        first = _describe(annotations, int(has_area.argmin()))
        warnings.warn(
            f"{file}: dropped {(~has_area).sum()} of {len(boxes)} boxes that have no area inside "
            f"their image; the first is {first}",
            DataWarning,
            stacklevel=2,
        )

    rows = np.flatnonzero(has_area)
    rows = rows[np.argsort(image_of[rows], kind="stable")]
    starts = np.searchsorted(image_of[rows], np.arange(len(images) + 1))
    per_box = (array[rows] for array in (boxes, labels, areas, crowd))
    return Split(_split_name(file), file, classes, paths, sizes, starts, *per_box)


def _parse(file: Path) -> _File:
    try:
        return _FILE.validate_python(json.loads(file.read_bytes()))
    except ValidationError as error:
        raise InputError(f"{file} is not valid COCO: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None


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
    for name, count in Counter(category.name for category in classes).most_common(1):
        if count > 1:
            raise InputError(f"{file}: {count} categories are named {name!r}; rename or join them")
    return classes


def _describe(annotations: list[_Annotation], row: int) -> str:
    identity = annotations[row].get("id")
    return f"annotations[{row}]" + ("" if identity is None else f" (id {identity})")


def _indices(
    file: Path, annotations: list[_Annotation], key: str, declared: list[int | str]
) -> np.ndarray:
    index_of: dict[object, int] = {identity: index for index, identity in enumerate(declared)}
    indices = np.array([index_of.get(row.get(key), -1) for row in annotations], dtype=np.int64)
    for row in np.flatnonzero(indices < 0):
        raise InputError(
            f"{file}: {_describe(annotations, int(row))} has {key} {annotations[row].get(key)!r}, "
            "which the file does not declare"
        )
    return indices


def _find_images(file: Path, images: list[_Image]) -> tuple[np.ndarray, np.ndarray]:
    if not images:
        raise InputError(f"{file} lists no images")
    names = [image["file_name"].replace("\\", "/") for image in images]
    root, split = _root(file), _split_name(file)
    folders = [root / split, root / "images" / split, root / "images", root]
    folder = max(folders, key=lambda folder: sum((folder / name).is_file() for name in names[:50]))
    paths = [folder / name for name in names]
    try:
        with ThreadPoolExecutor() as pool:
            sizes = list(pool.map(checked_size, paths))
    except InputError as error:
        raise InputError(f"{file} lists an image that cannot be read: {error}") from None

    for image, path, (width, height) in zip(images, paths, sizes, strict=True):
        if (image.get("width") or width, image.get("height") or height) != (width, height):
            raise InputError(
                f"{file} gives {image.get('width')}x{image.get('height')} for {path}, which is "
                f"{width}x{height} once upright by its EXIF tag; its boxes would be misplaced"
            )
    return np.array([str(path) for path in paths]), np.array(sizes)
