"""Reads the detections.jsonl that `predict` writes, for the images of a split."""

import filecmp
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from uavkernels.data.dataset import NO_DETECTIONS, Category, DetectionArrays, Split, pair_classes
from uavkernels.data.formats.split_names import is_plain_split, shared_start, split_kind
from uavkernels.data.formats.text import bad_line, read_lines
from uavkernels.errors import DataWarning, InputError
from uavkernels.settings import first_problem

HIGHEST_USUAL_FLOOR = 0.1  # A file whose scores all lie above this was cut at a threshold.


@with_config(ConfigDict(allow_inf_nan=False))
class _Detection(TypedDict):
    label: str
    score: float
    box: tuple[float, float, float, float]


class _Line(TypedDict):
    source: str
    frame: int
    width: int
    height: int
    detections: list[_Detection]


class _Claim(NamedTuple):
    """A line that may be an image's."""

    closeness: float  # How many names their paths end with alike, or infinity for one file.
    number: int
    line: _Line


_LINE = TypeAdapter(_Line)


def read_predictions(file: Path, split: Split) -> list[DetectionArrays]:
    """Return the detections in each of the split's images. Other lines are passed over."""
    lines = _line_of_each_image(file, split)
    if not lines:
        raise InputError(f"{file} has no line for any image of the {split.name} split")
    if absent := len(split) - len(lines):
        message = f"{file} has no line for {absent} images, which count as having no detections"
        warnings.warn(message, DataWarning, stacklevel=2)

    names = sorted({row["label"] for line in lines.values() for row in line["detections"]})
    labels = pair_classes([Category(0, name) for name in names], split.classes)
    if names and (labels < 0).all():
        raise InputError(
            f"{file} has only {', '.join(map(repr, names))}, none of which is a class of "
            f"{split.source}; pair them as in --map {split.classes[0].name}={names[0]}"
        )
    unpaired = [name for name, label in zip(names, labels, strict=True) if label < 0]
    undetected = np.setdiff1d(split.labels, labels)
    if unpaired and len(undetected):
        name = split.classes[undetected[0]].name
        warnings.warn(
            f"{file} has no {name!r}, and the labels no {unpaired[0]!r}; if those are one class, "
            f"give --map {name}={unpaired[0]}",
            DataWarning,
            stacklevel=2,
        )
    label_of, found = dict(zip(names, labels, strict=True)), [NO_DETECTIONS] * len(split)
    for image, line in lines.items():
        rows = line["detections"]
        found[image] = DetectionArrays(
            np.array([row["box"] for row in rows]).reshape(-1, 4),
            np.array([row["score"] for row in rows]),
            np.array([label_of[row["label"]] for row in rows], dtype=int),
        )
    lowest = min((own.scores.min() for own in found if len(own.scores)), default=0)
    if lowest > HIGHEST_USUAL_FLOOR:
        warnings.warn(
            f"{file} has no score under {lowest:.2f}. AP also counts weak detections, so for a "
            "figure to compare with others, predict with --threshold 0.01",
            DataWarning,
            stacklevel=2,
        )
    return found


def _read(file: Path) -> Iterator[tuple[int, _Line]]:
    for number, text in read_lines(file):
        try:
            yield number, _LINE.validate_python(json.loads(text))
        except ValidationError as error:
            raise bad_line(file, number, first_problem(error)) from None
        except (ValueError, RecursionError) as error:
            raise bad_line(file, number, f"it is not valid JSON: {error}") from None


def _line_of_each_image(file: Path, split: Split) -> dict[int, _Line]:
    """A source is its image by its path or, where the files have moved, by its path's end."""
    by_path, by_end = defaultdict(list), defaultdict(list)
    for index, path in enumerate(split.paths):
        by_path[os.path.realpath(path)].append(index)
        parts = Path(path).parts
        for start in range(len(parts)):
            by_end[parts[start:]].append(index)

    claims: dict[int, list[_Claim]] = defaultdict(list)
    for number, line in _read(file):
        source = Path(line["source"])
        if line["frame"] > 0 or "\0" in line["source"]:
            continue
        if same := by_path.get(os.path.realpath(source)):
            for image in same:
                claims[image].append(_Claim(np.inf, number, line))
            continue
        ends = (source.parts[start:] for start in range(len(source.parts)))
        end = next((end for end in ends if end in by_end), ())
        for image in by_end.get(end, ()):
            if _may_be_a_copy(source, Path(split.paths[image])):
                claims[image].append(_Claim(len(end), number, line))

    lines: dict[int, _Line] = {}
    claimed: dict[int, str] = {}
    for image, own in claims.items():
        best, *rest = sorted(own, key=lambda claim: -claim.closeness)
        path, line = split.paths[image], best.line
        if rest and rest[0].closeness == best.closeness:
            raise bad_line(
                file, rest[0].number, f"both it and line {best.number} could be {path}'s"
            )
        if claimed.setdefault(best.number, real := os.path.realpath(path)) != real:
            raise bad_line(file, best.number, f"{line['source']} could be several images")
        if [line["width"], line["height"]] != split.sizes[image].tolist():
            size = f"{line['width']}x{line['height']}"
            raise bad_line(file, best.number, f"it is of a {size} picture, which {path} is not")
        lines[image] = line
    return lines


def _may_be_a_copy(source: Path, image: Path) -> bool:
    """Images of two splits often share a name, so content decides, or else the folders."""
    if os.path.isfile(source) and os.path.isfile(image):
        return filecmp.cmp(source, image, shallow=False)
    shared = len(shared_start([source.parts[::-1], image.parts[::-1]]))
    theirs, ours = source.parts[:-shared], image.parts[:-shared]
    if len(theirs) > 1 and ours and os.path.isdir(Path(*ours[:-1], theirs[-1])):
        return False  # The set has a folder of that name itself, such as another flight.
    first, second = map(_innermost_split, (theirs, ours))
    return first is None or second is None or first == second


def _innermost_split(folders: tuple[str, ...]) -> str | None:
    return next((split_kind(name) for name in reversed(folders) if is_plain_split(name)), None)
