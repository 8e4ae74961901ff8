"""COCO: one JSON file for each split. AI-TOD, HIT-UAV and most labelling tools write it."""

import re
import warnings
from collections import Counter
from functools import partial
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
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut, Part, by_split
from uavkernels.data.formats.split_names import mention_in, name_splits
from uavkernels.data.formats.text import Head, read_json
from uavkernels.data.names import folded
from uavkernels.errors import DataWarning, InputError

ROBOFLOW_NAME = "_annotations.coco.json"
AITOD_CLASSES = {
    *("airplane", "bridge", "storage-tank", "ship"),
    *("swimming-pool", "vehicle", "person", "wind-mill"),
}
_PREFIX = "instances_"
_TABLE = re.compile(r'"(?:images|annotations?|categories)"\s*:\s*\[')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")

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


def recognises(file: Path, head: Head) -> bool:
    """Return whether a JSON file is an object with one of COCO's tables."""
    return head.text.lstrip().startswith("{") and _TABLE.search(head.text) is not None


def is_named_as_labels(file: Path) -> bool:
    """Return whether a file's name marks it as COCO's, even if it is too damaged to show that."""
    name = file.name.lower()
    is_a_split = file.parent.name.lower() == "annotations" and mention_in(file.stem) is not None
    return is_a_split or name.startswith(_PREFIX) or name == ROBOFLOW_NAME


def lay_out(candidates: Candidates) -> Layout:
    """Sort the files into splits. Several files of one split, as of flights, are pooled."""
    index, given = candidates.index, candidates.given
    every_file = [*candidates.files, *filter(is_named_as_labels, candidates.unsure)]
    files = [file for file in every_file if not file.name.lower().startswith(_OTHER_TASKS)]
    files = sorted({*files, given} if given else files or every_file)
    paths = [(*index.folder(file.parent).names, _own_name(file)) for file in files]
    splits = by_split(zip(name_splits(paths, index.root_name), files, strict=True))
    if given is not None:
        splits = _beside(given, splits)

    finder, parts = ImageFinder(index), []
    for name, own in splits.items():
        if mention_in(name) is None and len(own) == 1 and own[0].stem.lower().startswith(_PREFIX):
            name = _own_name(own[0])
        parts.append(
            Part(name, own[0] if len(own) == 1 else index.root, partial(read, own, finder))
        )
    if given is not None:
        return Layout(parts)
    unused = [file for file in every_file if file not in files]
    return Layout(parts, [LeftOut("label files of other tasks", unused)], index.images)


def _own_name(file: Path) -> str:
    """Return the split that a file's name mentions, or else what follows `instances_`."""
    if mention := mention_in(file.stem):
        return mention.split
    return file.stem[len(_PREFIX) :] if file.stem.lower().startswith(_PREFIX) else file.stem


def _beside(given: Path, splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Return the splits that go with a file, where a folder may hold several versions of each."""

    def version(file: Path) -> str:
        return re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?", "", file.name.lower())

    kept = {}
    for name, files in splits.items():
        if given in files:
            kept[name] = [given]
        elif mention_in(name) is not None:
            near = [file for file in files if given.parent.parent in file.parents[:2]]
            kin = [file for file in near if version(file) == version(given)]
            usual = list(filter(is_named_as_labels, near))
            if kin or usual:
                kept[name] = [file for file in kin if file.parent == given.parent] or kin or usual
    return kept


def read(files: list[Path], finder: ImageFinder) -> Labels:
    """Read the files of one split."""
    pieces = [_read_file(file, finder) for file in files]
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


def _read_file(file: Path, finder: ImageFinder) -> tuple[list[ImageLabels], tuple[Category, ...]]:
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
    found = finder.find_named(file, names, _own_name(file), is_list=False)
    _check_repeats(file, names, found)
    # A missing image is reported as lying with the others.
    root = finder.index.root
    usual = next((path.parent for path in found if path), root / _own_name(file))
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
