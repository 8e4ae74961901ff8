"""Turns unlabelled pictures and videos into training images that hold no objects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from uavkernels.data.dataset import Split
from uavkernels.data.frames import Frame
from uavkernels.data.sources import is_video, list_sources, read_file

SECONDS_BETWEEN_FRAMES = 1.0  # Nearer frames of a video are near twins.


def read_as_backgrounds(sources: Sequence[Path], like: Split, folder: Path) -> Split:
    """Return a split without objects, with the classes of `like`.

    Args:
        sources: Files, folders or patterns, as `predict` takes them.
        like: A split of the set that they will join.
        folder: Where a video's frames and a file's pages are written, to be read as images.
    """
    files = dict.fromkeys(path for source in sources for path in list_sources(source).paths)
    paths: list[str] = []
    sizes = []
    for frame in (frame for file in files for frame in _chosen_frames(file)):
        path = frame.path
        if not frame.is_whole_file:
            path = folder / f"{len(paths)}.png"
            frame.read().save(path, compress_level=1)
        paths.append(str(path))
        sizes.append(frame.size)
    return replace(
        like.subset(np.zeros(0, int), like.name),
        paths=np.array(paths),
        ids=np.array(paths),
        numeric_ids=np.zeros(len(paths), bool),
        sizes=np.array(sizes),
        starts=np.zeros(len(paths) + 1, int),
    )


def _chosen_frames(file: Path) -> Iterator[Frame]:
    due = 0.0
    for frame in read_file(file):
        if not is_video(file) or frame.seconds >= due:
            due = frame.seconds + SECONDS_BETWEEN_FRAMES
            yield frame
