"""MOT, as UAVSwarm uses it: one text file for each sequence of frames."""

import configparser
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from uavkernels.data.formats.folders import WHOLE_SET, child, folders_near, split_name
from uavkernels.data.formats.labels import (
    ImageLabels,
    Kind,
    Labels,
    Part,
    from_corner_and_sides,
    number_names,
    rows_by_image,
)
from uavkernels.data.formats.text import bad_line, read_table, read_text, whole_numbers
from uavkernels.data.images import SUFFIXES
from uavkernels.errors import InputError
from uavkernels.files import walk_files

COLUMNS = ("frame", "track", "left", "top", "width", "height", "use", "class", "visibility", "z")
MOST_FRAMES = 1_000_000


def find(data: Path) -> list[Part]:
    if data.is_file():
        depth = {"seqinfo.ini": 0, "gt.txt": 1}.get(data.name.lower())
        return [] if depth is None else find(data.absolute().parents[depth])
    by_split = defaultdict(list)
    for folder in folders_near(data, 3):
        if file := child(child(folder, "gt"), "gt.txt"):
            source = folder if folder == data else folder.parent
            name = WHOLE_SET if folder == data else split_name(source, data)
            by_split[name, source].append((folder, file))
    return [Part(*key, partial(read, sequences)) for key, sequences in by_split.items()]


def read(sequences: list[tuple[Path, Path]]) -> Labels:
    names: dict[str, int] = {}
    frames = [frame for pair in sequences for frame in _read_sequence(*pair, names)]
    return Labels(frames, list(names))


def _read_info(folder: Path) -> tuple[str, int, tuple[int, int]]:
    """The frames' folder, their count and their size. The numbers are 0 if not stated."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    file = child(folder, "seqinfo.ini")
    try:
        parser.read_string("\n".join(map(str.strip, read_text(file).split("\n"))) if file else "")
        info = {
            key: value.strip("'\"") for section in parser.values() for key, value in section.items()
        }
        count, width, height = (int(info.get(k, 0)) for k in ("seqlength", "imwidth", "imheight"))
    except InputError:
        raise
    except (configparser.Error, ValueError) as error:
        raise InputError(f"{file} cannot be read: {' '.join(str(error).split())}") from None
    if not 0 <= count <= MOST_FRAMES:
        raise InputError(f"{file}: seqLength is {count}; the limit is {MOST_FRAMES:,}")
    return info.get("imdir", "img1"), count, (width, height)


def _read_sequence(folder: Path, file: Path, met: dict[str, int]) -> list[ImageLabels]:
    frames_name, count, size = _read_info(folder)
    frames = child(folder, frames_name) or folder / frames_name
    paths = {int(path.stem): path for path in walk_files(frames, SUFFIXES) if path.stem.isdecimal()}
    if 0 in paths:
        raise InputError(f"{paths[0]}: MOT counts frames from 1, so the labels would be one off")

    lines, table = read_table(file, COLUMNS, optional=4)
    lengths = (~np.isnan(table)).sum(1)
    for row in np.flatnonzero(lengths != lengths[:1]):
        problem = f"it has {lengths[row]} fields, but line {lines[0]} has {lengths[0]}"
        raise bad_line(file, lines[row], problem)
    frame_of = whole_numbers(file, lines, table[:, 0], "frame", 1, count or MOST_FRAMES)
    # MOT15 has ten columns, which end on a place in the world and name no class.
    stated = np.where((lengths < len(COLUMNS)) & (table[:, 7] >= 0), table[:, 7], 1)
    classes = whole_numbers(file, lines, stated, "class", 0, 2**31)
    used = table[:, 6] != 0
    kinds = np.where(np.isin(classes, classes[used]), Kind.CROWD, Kind.REGION)
    kinds[used] = Kind.OBJECT
    labels = np.zeros(len(kinds), dtype=np.int64)
    labels[kinds != Kind.REGION] = number_names(list(map(str, classes[kinds != Kind.REGION])), met)
    boxes = from_corner_and_sides(table[:, 2:6])

    numbers = sorted({*paths, *frame_of.tolist()})
    groups = rows_by_image(np.searchsorted(numbers, frame_of), len(numbers))
    return [
        ImageLabels(
            paths.get(number, frames / f"{number:06}.jpg"),
            f"{folder.resolve().name}/{number}",
            file,
            lines[rows],
            boxes[rows],
            labels[rows],
            kinds[rows],
            size,
        )
        for number, rows in zip(numbers, groups, strict=True)
    ]
