"""YOLO and Darknet: a text file of normalised boxes or polygons for each image."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.formats import per_image
from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, join_classes, number_names
from uavkernels.data.formats.layout import Candidates, Layout
from uavkernels.data.formats.text import (
    Head,
    bad_line,
    read_head,
    read_rows,
    to_number,
    whole_numbers,
    wrong_length,
)
from uavkernels.data.formats.yolo_classes import ClassLists
from uavkernels.data.formats.yolo_index import find_index_files, locate_splits

COLUMNS = ("class", "centre x", "centre y", "width", "height")
MOST_CLASSES = 100_000
LARGEST_SHARE = 2  # Boxes may cross an image's edge, but a number from here on is in pixels.
_EDGE_SLACK = 0.05


class _Row(NamedTuple):
    line: int
    number: float  # Of its class.
    values: list[float]


def recognises(file: Path, head: Head) -> bool:
    """Return whether the first row is a class and shares of the image, or at least as long."""
    shares = head.numbers[1:5]
    has_shares = any(share % 1 for share in shares) and max(map(abs, shares)) < LARGEST_SHARE
    return len(head.numbers) == len(COLUMNS) or (len(head.numbers) > len(COLUMNS) and has_shares)


def lay_out(candidates: Candidates) -> Layout:
    """Find the splits that a data.yaml or obj.data states, and else those of lists and folders."""
    index, known = candidates.index, len(candidates.index.texts[".txt"])
    index_files = find_index_files(index, candidates.given, candidates.files)
    finder = ImageFinder(index)
    stated = [listing for own in index_files for listing in locate_splits(own, finder)]
    # Their paths may have led outside the folder, to more label files.
    files, unsure = list(candidates.files), list(candidates.unsure)
    for file in index.texts[".txt"][known:]:
        (files if recognises(file, read_head(file)) else unsure).append(file)

    classes = ClassLists(index, index_files)
    return per_image.lay_out(
        replace(candidates, files=files, unsure=unsure),
        partial(read, classes=classes, has_points=any(own.has_points for own in index_files)),
        stated,
        has_backgrounds=True,
    )


def read(pairs: list[tuple[Path, Path | None]], classes: ClassLists, has_points: bool) -> Labels:
    """Read the images of one split. With `has_points`, key points follow each box."""
    rows = {file: _read_rows(file, has_points) for _, file in pairs if file}
    has_polygons = _has_polygons(rows.items())
    class_lists = [classes.for_file(file or image) for image, file in pairs]
    declared = list(dict.fromkeys(filter(None, class_lists)))
    joined, indices = join_classes(declared)
    index_of = {
        own: dict(zip((category.id for category in own), relabel.tolist(), strict=True))
        for own, relabel in zip(declared, indices, strict=True)
    }

    names: dict[str, int] = {}
    images = []
    for (image, file), own in zip(pairs, class_lists, strict=True):
        if file is None:
            images.append(ImageLabels.empty(image))
            continue
        lines = np.array([row.line for row in rows[file]], dtype=int)
        stated = np.array([row.number for row in rows[file]])
        numbers = whole_numbers(file, lines, stated, "class", 0, MOST_CLASSES).tolist()
        if own:
            known = index_of[own]
            for line, number in zip(lines, numbers, strict=True):
                if number not in known:
                    raise bad_line(file, line, f"class {number} has no name")
            labels = np.array([known[number] for number in numbers], dtype=int)
        else:
            labels = number_names(list(map(str, numbers)), names)
        boxes = np.array([_box(file, row, has_polygons) for row in rows[file]]).reshape(-1, 4)
        kinds = np.full(len(lines), Kind.OBJECT)
        images.append(ImageLabels(image, file, lines, boxes, labels, kinds))
    return Labels(images, joined if declared else list(names), normalised=True)


def _read_rows(file: Path, has_points: bool) -> list[_Row]:
    rows = []
    for line, fields in read_rows(file):
        if has_points:
            fields = fields[: len(COLUMNS)]
        number, *values = (to_number(file, line, field) for field in fields)
        # A box, or the four corners of an oriented one, may be followed by a score or a track id.
        if len(values) in (5, 9) and _is_score_or_track(values[-1]):
            values.pop()
        if len(values) < 4 or len(values) % 2:
            raise wrong_length(file, line, fields, COLUMNS)
        rows.append(_Row(line, number, values))
    return rows


def _is_score_or_track(value: float) -> bool:
    return 0 <= value <= 1 or value.is_integer()


def _is_track(value: float) -> bool:
    return value.is_integer() and value not in (0, 1)


def _is_surely_tracked(row: _Row) -> bool:
    """Return whether a row is a box with a score and a track id, which no share could be."""
    return len(row.values) == 6 and 0 <= row.values[4] <= 1 and _is_track(row.values[5])


def _may_be_tracked(row: _Row) -> bool:
    """Return whether a row could be a triangle, or a tracker's box, which stays in its image."""
    if len(row.values) != 6 or row.values[5] not in (0, 1):
        return False
    x, y, width, height = row.values[:4]
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _EDGE_SLACK


def _has_polygons(files: Iterable[tuple[Path, list[_Row]]]) -> bool:
    """Return whether a split has polygons, which decides the rows that could be either."""
    has_polygons, has_tracks, either = False, False, None
    for file, rows in files:
        for row in rows:
            if _is_surely_tracked(row):
                has_tracks = True
            elif _may_be_tracked(row):
                either = either or (file, row.line)
            elif len(row.values) > 4:
                has_polygons = True
    if has_polygons and has_tracks and either:
        problem = "it may be a triangle, or a box with a score and a track id, as the set has both"
        raise bad_line(*either, problem)
    return has_polygons


def _box(file: Path, row: _Row, has_polygons: bool) -> list[float]:
    """Return a row's corners. A polygon gives the box around it."""
    is_tracked = _is_surely_tracked(row) or (_may_be_tracked(row) and not has_polygons)
    shares = row.values[:4] if is_tracked else row.values
    if (largest := max(map(abs, shares))) >= LARGEST_SHARE:
        raise bad_line(file, row.line, f"{largest:g} is no share of the image's side, from 0 to 1")
    if len(shares) > 4:
        xs, ys = shares[::2], shares[1::2]
        return [min(xs), min(ys), max(xs), max(ys)]
    x, y, width, height = shares
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
