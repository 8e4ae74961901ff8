"""What the formats with one label file for each sequence of frames share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uavkernels.data.formats.index import FileIndex
from uavkernels.data.formats.labels import ImageLabels, Labels, rows_by_image
from uavkernels.data.formats.layout import Layout, LeftOut, Part, by_split
from uavkernels.data.formats.split_names import Certainty, mention_along, name_splits, shared_start
from uavkernels.data.formats.text import read_head
from uavkernels.errors import InputError

MOST_FRAMES = 1_000_000


class Sequence(NamedTuple):
    """A label file, with the frames that it numbers."""

    name: str
    file: Path
    place: Path  # Its folder, whose path may tell its split.
    frames_folder: Path
    frames: dict[int, Path]


def numbered_frames(images: list[Path]) -> dict[int, Path]:
    """Return a sequence's images by the numbers that they are named with."""
    frames: dict[int, Path] = {}
    for image in images:
        if not image.stem.isdecimal():
            continue
        if int(image.stem) == 0:
            raise InputError(f"{image}: frames count from 1, so the labels would be one off")
        if (other := frames.setdefault(int(image.stem), image)) != image:
            raise InputError(f"both {other} and {image} are frame {int(image.stem)}; move one")
    return frames


def lay_out(
    index: FileIndex, sequences: list[Sequence], read: Callable[[list[Sequence]], Labels]
) -> Layout:
    """Sort sequences into splits by their folders, or else by lists of their names."""
    names = name_splits([index.folder(own.place).names for own in sequences], index.root_name)
    listed = _listed_splits(index)
    names = [name or listed.get(own.name) for name, own in zip(names, sequences, strict=True)]
    parts = [
        Part(name, Path(*shared_start(one.place.parts for one in own)), partial(read, own))
        for name, own in by_split(zip(names, sequences, strict=True)).items()
    ]
    used = {frame for sequence in sequences for frame in sequence.frames.values()}
    unused = [image for image in index.images if image not in used]
    return Layout(parts, [LeftOut("images that are in no labelled sequence", unused)])


def _listed_splits(index: FileIndex) -> dict[str, str]:
    """Return the split of each sequence that a file such as seqmaps/test.txt names."""
    return {
        name: mention.split
        for file in index.texts[".txt"]
        if (mention := mention_along([file.stem], Certainty.AT_THE_END))
        for name in map(str.strip, read_head(file).text.splitlines())
    }


def split_into_frames(
    sequence: Sequence, frame_of: np.ndarray, rows: ImageLabels
) -> list[ImageLabels]:
    """Deal a whole sequence's `rows` out to its frames. A frame with none is background."""
    numbers = sorted({*sequence.frames, *frame_of.tolist()})
    groups = rows_by_image(np.searchsorted(numbers, frame_of), len(numbers))
    digits = max((len(frame.stem) for frame in sequence.frames.values()), default=6)
    return [
        rows._replace(
            path=sequence.frames.get(number, sequence.frames_folder / f"{number:0{digits}}.jpg"),
            id=f"{sequence.name}/{number}",
            places=rows.places[own],
            boxes=rows.boxes[own],
            labels=rows.labels[own],
            kinds=rows.kinds[own],
        )
        for number, own in zip(numbers, groups, strict=True)
    ]
