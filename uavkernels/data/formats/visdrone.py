"""VisDrone: DET has a text file for each image, and VID and MOT one for each sequence."""

from pathlib import Path

import numpy as np

from uavkernels.data.boxes import from_corner_and_sides
from uavkernels.data.dataset import Category
from uavkernels.data.formats import per_image, sequences
from uavkernels.data.formats.finding import ImageFinder
from uavkernels.data.formats.labels import ImageLabels, Kind, Labels
from uavkernels.data.formats.layout import Candidates, Layout
from uavkernels.data.formats.sequences import MOST_FRAMES, Sequence
from uavkernels.data.formats.text import Head, read_table, whole_numbers
from uavkernels.errors import InputError

_NAMES = "pedestrian people bicycle car van truck tricycle awning-tricycle bus motor"
CLASSES = tuple(Category(*pair) for pair in enumerate(_NAMES.split(), start=1))
COLUMNS = ("left", "top", "width", "height", "score", "class", "truncation", "occlusion")
VIDEO_COLUMNS = ("frame", "track", *COLUMNS)
IGNORED_REGION, OTHERS = 0, 11


def recognises(file: Path, head: Head) -> bool:
    """Return whether a file's first row is that of one image's object."""
    return len(head.numbers) == len(COLUMNS)


def recognises_video(file: Path, head: Head) -> bool:
    """Return whether a file's first row is that of a sequence, and not MOT's, which ends on -1."""
    is_as_long = len(head.numbers) == len(VIDEO_COLUMNS)
    return _is_in_place(file) and is_as_long and min(head.numbers[-3:]) >= 0


def _is_in_place(file: Path) -> bool:
    return file.parent.name.lower() == "annotations"


def lay_out(candidates: Candidates) -> Layout:
    """Find the splits of VisDrone-DET."""
    return per_image.lay_out(candidates, read)


def lay_out_videos(candidates: Candidates) -> Layout:
    """Find the splits of VisDrone-VID or -MOT, where a file is named as its folder of frames."""
    finder, found = ImageFinder(candidates.index), []
    recognised = set(candidates.files)
    for file in sorted([*candidates.files, *candidates.unsure]):
        folders = finder.folders_called(file, file.stem)
        # A file that is empty or damaged is known by its place, and its reader names the fault.
        if file not in recognised and not (folders and _is_in_place(file)):
            continue
        if len(folders) > 1:
            raise InputError(f"both {folders[0].path} and {folders[1].path} could be {file}'s")
        folder = folders[0].path if folders else file.parent.parent / "sequences" / file.stem
        frames = sequences.numbered_frames(folders[0].own_images if folders else [])
        found.append(Sequence(file.stem, file, file.parent, folder, frames))
    return sequences.lay_out(candidates.index, found, read_videos)


def read(pairs: list[tuple[Path, Path | None]]) -> Labels:
    """Read the images of one split."""
    images = [
        _objects(image, file, *read_table(file, COLUMNS)) if file else ImageLabels.empty(image)
        for image, file in pairs
    ]
    return Labels(images, CLASSES, "visdrone")


def read_videos(own: list[Sequence]) -> Labels:
    """Read the sequences of one split."""
    frames = []
    for sequence in own:
        file = sequence.file
        lines, table = read_table(file, VIDEO_COLUMNS)
        frame_of = whole_numbers(file, lines, table[:, 0], "frame", 1, MOST_FRAMES)
        rows = _objects(file, file, lines, table[:, 2:])
        frames += sequences.split_into_frames(sequence, frame_of, rows)
    return Labels(frames, CLASSES, "visdrone")


def class_numbers(file: Path, lines: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the checked class of each row, of labels or of results."""
    return whole_numbers(file, lines, table[:, 5], "class", IGNORED_REGION, OTHERS)


def _objects(image: Path, file: Path, lines: np.ndarray, table: np.ndarray) -> ImageLabels:
    numbers = class_numbers(file, lines, table)
    kinds = np.where(table[:, 4] == 0, Kind.CROWD, Kind.OBJECT)
    kinds[numbers == IGNORED_REGION] = Kind.REGION
    kinds[numbers == OTHERS] = Kind.OTHER
    return ImageLabels(image, file, lines, from_corner_and_sides(table[:, :4]), numbers - 1, kinds)
