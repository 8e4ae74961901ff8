"""Writes a data set anew in COCO's layout, with other splits or with its scenes cut into tiles."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import Split
from uavkernels.data.formats.layout import LeftOut
from uavkernels.data.formats.split_names import is_plain_split
from uavkernels.data.joining import all_classes, join_splits
from uavkernels.data.names import natural_order
from uavkernels.data.splits import DataSet
from uavkernels.data.tiling import TileGrid
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import blaming, locked, partial_path

SPLITS = ("train", "val", "test")
LEAST_SHARE_IN_TILE = 0.7  # Of a box's area. A smaller piece of an object is not labelled.
UNLABELLED = "DontCare"  # The class that every reader takes for a region with no labels.


class Tiles(NamedTuple):
    """Says how scenes are cut: into squares that overlap by at least some pixels."""

    side: int
    overlap: int


class _Picture(NamedTuple):
    name: str  # Of its file.
    size: tuple[int, int]
    boxes: np.ndarray
    rows: np.ndarray  # Where the split has each box's class and kind.
    regions: np.ndarray


def open_set(data: Path, format: str | None) -> DataSet:
    """Return a data set whose images are whole files."""
    dataset = DataSet(data, format)
    if dataset.is_on_rasters:
        raise InputError(
            f"{data} has rasters with GeoJSON labels, whose map positions a new set would lose; "
            "train divides and cuts those by itself"
        )
    return dataset


def own_splits(dataset: DataSet, val: str = "val") -> dict[str, Split]:
    """Return the splits that a set has, with the one named `val` as its val split."""
    unsplit = next((name for name in dataset.parts if not is_plain_split(name)), "train")
    train = dataset.find("train") or dataset.find("trainval") or dataset.find(unsplit)
    splits = {
        name: dataset.read(part.name)
        for name, part in {"train": train, "test": dataset.find("test")}.items()
        if part is not None and part is not dataset.find(val)
    }
    if val != "val" or dataset.find(val) is not None:
        splits["val"] = dataset.read(val)
    if "train" in splits:
        # Training would leave these out too, but could not tell that two links are one image.
        held = [path for name in SPLITS[1:] if name in splits for path in splits[name].paths]
        if len(rest := np.flatnonzero(~np.isin(splits["train"].paths, held))):
            splits["train"] = splits["train"].subset(rest, "train")
    return {name: splits[name] for name in SPLITS if name in splits}


def warn_of_left_out(dataset: DataSet, splits: Mapping[str, Split]) -> None:
    """Name the images and label files of a set that are in none of its new splits."""
    kept = {Path(path) for split in splits.values() for path in split.paths}
    groups = dataset.left_out()
    for part in dataset.parts.values():
        if images := sorted(dataset.images_of(part) - kept):
            groups.append(LeftOut(f"images of the split {part.name}", images))
    for group in groups:
        warnings.warn(group.note(), DataWarning, stacklevel=2)


def random_splits(dataset: DataSet, shares: Sequence[int], seed: int) -> dict[str, Split]:
    """Deal all images of a set at random, in proportion to the shares of train, val and test."""
    if len(shares) not in (2, 3) or min(shares) < 1:
        raise InputError("shares must be two or three numbers above 0, for train, val and test")
    splits = [dataset.read(name) for name in dataset.parts]
    pooled = join_splits(splits, all_classes(splits))
    paths, unique = np.unique(pooled.paths, return_index=True)  # Two splits may list one image.
    in_order = unique[np.argsort(list(map(natural_order, paths)))]
    counts = [len(paths) * share // sum(shares) for share in shares[:-1]]
    parts = np.split(np.random.default_rng(seed).permutation(in_order), np.cumsum(counts))
    if min(map(len, parts)) == 0:
        raise InputError(f"{dataset.path} has {len(paths)} images, too few for these shares")
    return {
        name: pooled.subset(np.sort(part), name) for name, part in zip(SPLITS, parts, strict=False)
    }


def write_splits(
    splits: Mapping[str, Split],
    out: Path,
    tiles: Tiles | None = None,
    after_image: Callable[[], None] = lambda: None,
) -> dict[str, int]:
    """Write splits into an empty folder. Whole images are linked to, and tiles are PNG files.

    Args:
        splits: Each split by its new name.
        out: The folder. It gets its label files last, so a stopped run leaves no data set.
        tiles: How the images are cut, if they are. Tiles with no object are left out.
        after_image: Is called once for each image of the splits.

    Returns:
        The number of images or tiles in each split.
    """
    if tiles is not None and not 0 <= tiles.overlap <= tiles.side * 3 // 4:
        raise InputError(f"overlap must be from 0 to 3/4 of the tile, not {tiles.overlap}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; choose another")
    classes, counts = all_classes(list(splits.values())), {}
    with locked(out):
        labels = partial_path(out)
        labels.mkdir()
        for name, split in splits.items():
            split, pictures = split.with_classes(classes), []
            for index, file in enumerate(_file_names(split)):
                if tiles is None:
                    pictures.append(_link_image(split, index, out / name, file))
                else:
                    pictures += _cut_image(split, index, out / name, file, tiles)
                after_image()
            if not pictures:
                raise InputError(f"no object of {split.source} fits into a tile; use larger ones")
            (labels / f"instances_{name}.json").write_text(json.dumps(_as_coco(split, pictures)))
            counts[name] = len(pictures)
        labels.rename(out / "annotations")
    return counts


def _file_names(split: Split) -> list[str]:
    """Return the name of each image, with a number before it if some names recur."""
    files = [Path(path) for path in split.paths]
    if len({file.name.lower() for file in files}) == len(files):
        return [file.name for file in files]
    return [f"{number:06}-{file.name}" for number, file in enumerate(files, 1)]


def _link_image(split: Split, index: int, folder: Path, name: str) -> _Picture:
    folder.mkdir(exist_ok=True)
    (folder / name).symlink_to(os.path.abspath(split.paths[index]))
    rows = np.arange(split.starts[index], split.starts[index + 1])
    size = tuple(split.sizes[index].tolist())
    return _Picture(name, size, split.boxes[rows], rows, split.regions_of(index))


def _cut_image(
    split: Split, index: int, folder: Path, name: str, tiles: Tiles
) -> Iterator[_Picture]:
    """Save the tiles that hold an object. One that reaches past a small scene is black there."""
    folder.mkdir(exist_ok=True)
    image, side = split.read_image(index), tiles.side
    rows = np.arange(split.starts[index], split.starts[index + 1])
    boxes = split.boxes[rows].clip(0, image.size * 2)
    grid = TileGrid(image.size[::-1], (side, side), tiles.overlap / side)
    for left, top in grid.origins.tolist():
        corner = [left, top] * 2
        pieces, regions = ((own - corner).clip(0, side) for own in (boxes, split.regions_of(index)))
        is_object = ~split.crowd[rows] & (_areas(pieces) >= LEAST_SHARE_IN_TILE * _areas(boxes))
        if not is_object.any():
            continue
        file = folder / f"{name}-{left}-{top}.png"
        with blaming(file):
            image.crop((left, top, left + side, top + side)).save(file, compress_level=1)
        kept = is_object | (split.crowd[rows] & (_areas(pieces) > 0))
        yield _Picture(
            file.name, (side, side), pieces[kept], rows[kept], regions[_areas(regions) > 0]
        )


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _as_coco(split: Split, pictures: Sequence[_Picture]) -> dict[str, list[dict[str, object]]]:
    names = [category.name for category in split.classes]
    if any(len(picture.regions) for picture in pictures):
        names.append(UNLABELLED)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for number, (name, (width, height), boxes, rows, regions) in enumerate(pictures, 1):
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        is_ignored = split.crowd[rows] | split.difficult[rows]
        marks = [*zip(boxes, split.labels[rows], is_ignored, strict=True)]
        marks += [(region, len(names) - 1, False) for region in regions]
        for box, label, ignored in marks:
            left, top, right, bottom = box.tolist()
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": int(label) + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": int(ignored),
                }
            )
    categories: list[dict[str, object]] = [{"id": n, "name": own} for n, own in enumerate(names, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}
