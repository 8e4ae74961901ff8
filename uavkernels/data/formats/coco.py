"""COCO: one JSON file for each split. AI-TOD and Roboflow's exports use it too."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, NotRequired

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from uavkernels.data.dataset import Category
from uavkernels.data.formats.folders import (
    SPLIT_WORD,
    WHOLE_SET,
    child,
    entries,
    folders_near,
    split_kind,
)
from uavkernels.data.formats.labels import (
    ImageLabels,
    Kind,
    Labels,
    Part,
    distinct,
    from_corner_and_sides,
    rows_by_image,
)
from uavkernels.data.formats.text import read_json
from uavkernels.data.names import folded
from uavkernels.errors import InputError

ROBOFLOW_NAME = "_annotations.coco.json"
AITOD_CLASSES = {
    *("airplane", "bridge", "storage-tank", "ship"),
    *("swimming-pool", "vehicle", "person", "wind-mill"),
}

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]
Id = Annotated[int | str, Field(union_mode="left_to_right")]  # So that 1, 1.0 and "1" are one id.


class _Image(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[int | None]
    height: NotRequired[int | None]


@with_config(ConfigDict(allow_inf_nan=False))
class _Annotation(TypedDict):
    id: NotRequired[Id | None]
    image_id: Id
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


def find(data: Path) -> list[Part]:
    if data.is_dir():
        files = _label_files(data) or [file for f in entries(data) for file in _label_files(f)]
    elif data.suffix.lower() == ".json":
        # Where a folder holds several versions, the file's kin differ from it only in the split.
        kin = [file for file in entries(data.parent) if _less_split(file) == _less_split(data)]
        others = [*kin, *_label_files(_root(data))]
        by_name = {_split_name(file): file for file in reversed([data, *others])}
        files = list(reversed(by_name.values()))
    else:
        return []
    return [Part(_split_name(file), file, partial(read, file)) for file in files]


def _less_split(file: Path) -> str:
    return SPLIT_WORD.sub("*", file.name.lower())


def _label_files(root: Path) -> list[Path]:
    if not root.is_dir():
        return []
    listed = [f for f in entries(child(root, "annotations")) if f.suffix.lower() == ".json"]
    instances = [file for file in listed if file.name.lower().startswith("instances_")]
    beside = filter(None, (child(folder, ROBOFLOW_NAME) for folder in folders_near(root, 1)))
    named = [file for file in listed if SPLIT_WORD.search(file.stem.lower())]
    return [*instances, *beside] or named or listed[: len(listed) == 1]


def _split_name(file: Path) -> str:
    if file.name.lower() == ROBOFLOW_NAME:
        return file.resolve().parent.name
    if file.stem.lower().startswith("instances_"):
        return file.stem.partition("_")[2]
    word = SPLIT_WORD.search(file.stem.lower())
    return word[0] if word else WHOLE_SET


def _root(file: Path) -> Path:
    folder = file.absolute().parent
    is_below = file.name.lower() == ROBOFLOW_NAME or folder.name.lower() == "annotations"
    return folder.parent if is_below else folder


def read(file: Path) -> Labels:
    content = read_json(file, _FILE, "valid COCO")
    images, annotations = content["images"], content["annotations"]
    for key in ("images", "categories"):
        for repeated, count in Counter(item["id"] for item in content[key]).most_common(1):
            if count > 1:
                raise InputError(f"{file}: {count} {key} have the id {repeated!r}")
    classes = _classes(file, content)
    image_of = _indices(file, annotations, "image_id", [image["id"] for image in images])
    labels = _indices(file, annotations, "category_id", [category.id for category in classes])
    stated = np.array([annotation["bbox"] for annotation in annotations]).reshape(-1, 4)
    areas = np.array([row.get("area") or row["bbox"][2] * row["bbox"][3] for row in annotations])
    kinds = np.where([bool(row.get("iscrowd")) for row in annotations], Kind.CROWD, Kind.OBJECT)
    boxes = from_corner_and_sides(stated)

    names = [image["file_name"].replace("\\", "/") for image in images]
    folder = _image_folder(file, names)
    by_image = [
        ImageLabels(
            folder / name,
            str(image["id"]),
            file,
            rows,
            boxes[rows],
            labels[rows],
            kinds[rows],
            (image.get("width") or 0, image.get("height") or 0),
            areas[rows],
        )
        for image, name, rows in zip(
            images, names, rows_by_image(image_of, len(images)), strict=True
        )
    ]
    is_aitod = {folded(category.name) for category in classes} == AITOD_CLASSES
    return Labels(by_image, classes, "aitod" if is_aitod else "coco", place="annotations[{}]")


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
    file: Path, annotations: list[_Annotation], key: str, declared: list[int | str]
) -> np.ndarray:
    index_of: dict[object, int] = {identity: index for index, identity in enumerate(declared)}
    indices = np.array([index_of.get(row.get(key), -1) for row in annotations], dtype=np.int64)
    for row in np.flatnonzero(indices < 0):
        identity = annotations[row].get("id")
        raise InputError(
            f"{file}: annotations[{row}]{'' if identity is None else f' (id {identity})'} has "
            f"{key} {annotations[row].get(key)!r}, which the file does not declare"
        )
    return indices


def _image_folder(file: Path, names: list[str]) -> Path:
    root, split = _root(file), _split_name(file)
    own, shared = child(root, split), child(root, "images")
    folders = [own, child(shared, split), child(own, "images"), shared, root]
    # AI-TOD keeps the images of `training` in `train`, or in `trainval`.
    kinds = {split_kind(split), "trainval"} - {None}
    folders += [
        path for path in (*entries(root), *entries(shared)) if split_kind(path.name) in kinds
    ]
    return max(
        filter(None, folders),
        key=lambda folder: sum((folder / name).is_file() for name in names[:50]),
    )
