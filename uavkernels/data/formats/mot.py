"""MOT, as UAVSwarm uses it: a gt/gt.txt for each sequence of frames."""

import configparser
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.boxes import from_corner_and_sides
from uavkernels.data.formats import sequences
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels, number_names
from uavkernels.data.formats.layout import Candidates, Layout
from uavkernels.data.formats.sequences import MOST_FRAMES, Sequence
from uavkernels.data.formats.text import (
    Head,
    bad_line,
    read_lines,
    read_table,
    read_text,
    whole_numbers,
)
from uavkernels.errors import InputError

COLUMNS = ("frame", "track", "left", "top", "width", "height", "use", "class", "visibility", "z")


class _Info(NamedTuple):
    """What seqinfo.ini states. A number is 0 where it states none."""

    frames_folder: str = "img1"
    length: int = 0
    size: tuple[int, int] = (0, 0)


def recognises(file: Path, head: Head) -> bool:
    """Return whether a file is a sequence's gt/gt.txt."""
    return (file.parent.name.lower(), file.name.lower()) == ("gt", "gt.txt")


def lay_out(candidates: Candidates) -> Layout:
    """Find each sequence's frames, and its split."""
    index, found, infos = candidates.index, [], {}
    for file in candidates.files:
        folder = file.parent.parent
        infos[file] = info = _read_info(index.below(folder, "seqinfo.ini"))
        frames_folder = index.below(folder, info.frames_folder) or folder / info.frames_folder
        frames = sequences.numbered_frames(index.images_below(frames_folder))
        name = os.path.basename(os.path.abspath(folder))
        found.append(Sequence(name, file, folder, frames_folder, frames))
    _refuse_other_numberings([index.below(file.parent, "labels.txt") for file in candidates.files])
    return sequences.lay_out(index, found, partial(read, infos=infos))


def _refuse_other_numberings(class_lists: list[Path | None]) -> None:
    """CVAT numbers each export's classes by its own labels.txt."""
    names = {file: [name for _, name in read_lines(file)] for file in filter(None, class_lists)}
    longest = max(names, key=lambda file: len(names[file]), default=None)
    for file, own in names.items():
        if longest and own != names[longest][: len(own)]:
            raise InputError(f"{longest} and {file} number the classes differently; export again")


def read(own: list[Sequence], infos: dict[Path, _Info]) -> Labels:
    """Read the sequences of one split."""
    names: dict[str, int] = {}
    frames = [frame for one in own for frame in _read_sequence(one, infos[one.file], names)]
    return Labels(frames, list(names))


def _read_info(file: Path | None) -> _Info:
    if file is None:
        return _Info()
    text = "\n".join(map(str.strip, read_text(file).split("\n")))
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        parser.read_string(text)
        info = {
            key: value.strip("'\"") for section in parser.values() for key, value in section.items()
        }
        length, width, height = (int(info.get(k, 0)) for k in ("seqlength", "imwidth", "imheight"))
    except (configparser.Error, ValueError) as error:
        raise InputError(f"{file} cannot be read: {' '.join(str(error).split())}") from None
    if not 0 <= length <= MOST_FRAMES:
        raise InputError(f"{file}: seqLength is {length}; the limit is {MOST_FRAMES:,}")
    if ".." in info.get("imdir", "") or "/" in info.get("imdir", "").rstrip("/"):
        raise InputError(f"{file}: imDir is {info['imdir']!r}, not a folder beside this file")
    return _Info(info.get("imdir", "img1"), length, (width, height))


def _read_sequence(sequence: Sequence, info: _Info, met: dict[str, int]) -> list[ImageLabels]:
    file = sequence.file
    lines, table = read_table(file, COLUMNS, optional=4)
    lengths = (~np.isnan(table)).sum(1)
    if (lengths != lengths[:1]).any():
        row = int((lengths != lengths[0]).argmax())
        problem = f"it has {lengths[row]} fields, but line {lines[0]} has {lengths[0]}"
        raise bad_line(file, lines[row], problem)
    frame_of = whole_numbers(file, lines, table[:, 0], "frame", 1, info.length or MOST_FRAMES)
    stated = np.where((table[:, 7] >= 0) & (not _ends_on_places(table)), table[:, 7], 1)
    classes = whole_numbers(file, lines, stated, "class", 0, 2**31)

    used = table[:, 6] != 0
    kinds = np.where(np.isin(classes, classes[used]), Kind.CROWD, Kind.REGION)
    kinds[used] = Kind.OBJECT
    labels = np.zeros(len(kinds), dtype=np.int64)
    labels[kinds != Kind.REGION] = number_names(list(map(str, classes[kinds != Kind.REGION])), met)
    boxes = from_corner_and_sides(table[:, 2:6])
    rows = ImageLabels(file, file, lines, boxes, labels, kinds, info.size)
    return sequences.split_into_frames(sequence, frame_of, rows)


def _ends_on_places(table: np.ndarray) -> bool:
    """Return whether the last three of ten columns are x, y and z in the world, as in MOT15.

    Other files of ten columns have a class there, and then two small codes or shares.
    """
    if np.isnan(table[:, 9]).all():
        return False
    classes, codes = table[:, 7], table[:, 8:]
    return bool(
        (classes != classes.round()).any() or (classes < -1).any() or (abs(codes) > 4).any()
    )
