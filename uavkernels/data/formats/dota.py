"""DOTA: a text file of quadrilaterals for each scene. We take the box around each."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from uavkernels.data.formats import per_image
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, number_names
from uavkernels.data.formats.layout import Candidates, Layout, LeftOut
from uavkernels.data.formats.text import (
    Head,
    bad_line,
    read_rows,
    read_text,
    to_number,
    wrong_length,
)
from uavkernels.errors import InputError

VERSIONS = ("1.0", "1.5", "2.0")
COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "class", "difficult")
_HEADERS = ("imagesource", "gsd", "acquisition")
_NEW_SINCE_1_0 = "container-crane"
_VERSION_IN_A_NAME = re.compile(r"(?i)(?:dota|labeltxt)[-_ ]?v?(1[._]?0|1[._]?5|2[._]?0)(?!\d)")
_HORIZONTAL_COPY = re.compile(r"(?i)task2|hbb|reclabel")


def recognises(file: Path, head: Head) -> bool:
    """Return whether the first row after the header is eight numbers and a class name."""
    row = next((row for row in head.rows if not row[0].lower().startswith(_HEADERS)), [])
    has_letters = [any(map(str.isalpha, field)) for field in row]
    return has_letters[:9] == [False] * 8 + [True]


def lay_out(candidates: Candidates, version: str | None = None) -> Layout:
    """Find the splits in one of `VERSIONS`. By default the folders' names or the classes tell."""
    root, every_file = candidates.index.root, [*candidates.files, *candidates.unsure]
    stated = {folder: _version_of_labels(folder) for folder in {f.parent for f in every_file}}
    examples = {stated[file.parent]: file.parent for file in candidates.files}
    named = sorted(filter(None, examples))
    if version is None and len({own or "1.0" for own in examples}) > 1:
        choices = " or ".join(sorted({f"dota-{own or '1.0'}" for own in examples}))
        raise InputError(
            f"{root} has labels of two versions, in {' and '.join(map(str, examples.values()))}; "
            f"choose with --format {choices}"
        )
    if version is not None and version not in named and named and None not in examples:
        raise InputError(f"{examples[named[0]]} holds labels of DOTA v{named[0]}, not v{version}")
    wanted = set(stated.values()) if version is None else {version if version in named else None}
    files = [file for file in every_file if stated[file.parent] in wanted]

    # The download has a second folder, with the same objects as horizontal boxes.
    copies = {folder for folder in stated if _HORIZONTAL_COPY.search("/".join(folder.parts[-2:]))}
    oriented = {file.name for file in files if file.parent not in copies}
    kept = {file for file in files if file.parent not in copies or file.name not in oriented}
    own = [file for file in candidates.files if file in kept]

    @cache
    def ignores_difficult() -> bool:
        known = version or _version_in([*root.resolve().parts, *own[0].parts])
        if known is not None and (version or known != "1.0"):
            return known == "1.0"
        return not any(_NEW_SINCE_1_0 in read_text(file).lower() for file in own)

    unsure = [file for file in candidates.unsure if file in kept]
    layout = per_image.lay_out(
        replace(candidates, files=own, unsure=unsure),
        partial(read, ignores_difficult=ignores_difficult if own else lambda: True),
    )
    unused = [file for file in candidates.files if file not in kept]
    layout.left_out.append(LeftOut("label files of another version, or of Task 2", unused))
    return layout


def _version_in(names: Iterable[str]) -> str | None:
    """Return the version that the innermost of some folders' names states."""
    matches = [match[1] for match in map(_VERSION_IN_A_NAME.search, names) if match]
    return f"{matches[-1][0]}.{matches[-1][-1]}" if matches else None


def _version_of_labels(folder: Path) -> str | None:
    """A name further out than labelTxt may be that of the whole download, so it is only a hint."""
    starts = [place for place, name in enumerate(folder.parts) if "labeltxt" in name.lower()]
    return _version_in(folder.parts[starts[0] :] if starts else [folder.name])


def read(pairs: list[tuple[Path, Path | None]], ignores_difficult: Callable[[], bool]) -> Labels:
    """Read the scenes of one split. From v1.5 on, the benchmark scores difficult objects too."""
    names: dict[str, int] = {}
    scenes = [_read_scene(file, image, names) for image, file in pairs]
    if not ignores_difficult():
        for scene in scenes:
            scene.kinds[:] = Kind.OBJECT
    return Labels(scenes, list(names), "dota")


def _read_scene(file: Path | None, image: Path, met: dict[str, int]) -> ImageLabels:
    if file is None:
        return ImageLabels.empty(image)
    lines, corners, names, difficult = [], [], [], []
    for line, fields in read_rows(file):
        if fields[0].lower().startswith(_HEADERS):
            continue
        if len(fields) not in (9, 10):
            raise wrong_length(file, line, fields, COLUMNS)
        corners.append([to_number(file, line, field) for field in fields[:8]])
        if len(fields) == 9 and not any(map(str.isalpha, fields[8])):
            raise bad_line(file, line, f"the class is {fields[8]!r}, so a field is missing")
        lines.append(line)
        names.append(fields[8])
        difficult.append(len(fields) == 10 and to_number(file, line, fields[9]) != 0)
    points = np.array(corners).reshape(-1, 4, 2)
    boxes = np.hstack([points.min(1), points.max(1)])
    kinds = np.where(difficult, Kind.DIFFICULT, Kind.OBJECT)
    places = np.array(lines, dtype=int)
    return ImageLabels(image, file, places, boxes, number_names(names, met), kinds)
