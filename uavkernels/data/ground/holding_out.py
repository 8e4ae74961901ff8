"""Chooses the ground to hold out: a few compact pieces with a fifth of the objects."""

from collections.abc import Iterator, Sequence

import numpy as np

from uavkernels.data.division import HELD_OUT_RUNS, VAL_SHARE
from uavkernels.data.frames import Window
from uavkernels.data.ground.cells import Area, cut_in_two
from uavkernels.data.ground.scene import Overlaps, Scene

LEAST_OBJECTS_IN_A_PIECE = 50  # Where there are enough. Small pieces lose much to their borders.


def choose_held_out(
    scenes: Sequence[Scene],
    centres: Sequence[np.ndarray],
    trained: Sequence[Area],
    overlaps: Overlaps,
    seed: int,
) -> list[Area]:
    """Return each raster's held-out ground. Where rasters overlap, it is the same in all of them.

    Args:
        scenes: The rasters.
        centres: For each, its objects' centres (N, 2).
        trained: For each, the ground that the starting weights have seen, which is passed over.
        overlaps: From these rasters to themselves.
        seed: Decides which pieces are taken.
    """
    # The first raster that labels a piece of ground decides about it.
    labelled = [scene.labelled for scene in scenes]
    first = [own - overlaps.carry(labelled, i, end=i) for i, own in enumerate(labelled)]
    free = [own - overlaps.carry(trained, i) for i, own in enumerate(first)]
    total = sum(area.covers(*own.T).sum() for area, own in zip(first, centres, strict=True))
    points = [own[area.covers(*own.T)] for area, own in zip(free, centres, strict=True)]

    wanted = VAL_SHARE * total
    objects_in_a_piece = wanted / np.clip(wanted // LEAST_OBJECTS_IN_A_PIECE, 1, HELD_OUT_RUNS)
    pieces = []
    for index, (area, own) in enumerate(zip(free, points, strict=True)):
        if len(own):
            count, side = round(len(own) / objects_in_a_piece), area.side
            rows, columns = area.flags.shape
            for window, objects in _pieces(own // side, (0, 0, columns, rows), count):
                pieces.append((index, np.multiply(window, side), objects))

    held = [area.cleared() for area in labelled]
    taken = 0
    for place in np.random.default_rng(seed).permutation(len(pieces)):
        index, corners, objects = pieces[place]
        is_nearer = abs(taken + objects - wanted) < abs(taken - wanted)
        if taken + objects < total and (taken == 0 or is_nearer):
            held[index] = held[index].with_boxes(corners) & free[index]
            taken += objects
    return [overlaps.carry(held, i) & own for i, own in enumerate(labelled)]


def _pieces(points: np.ndarray, window: Window, count: int) -> Iterator[tuple[Window, int]]:
    """Part a window into `count` with equally many points, and yield each with that number."""
    axis = int(np.ptp(points, axis=0).argmax())
    along = np.sort(points[:, axis])
    if count < 2 or along[0] == along[-1]:
        yield window, len(points)
        return
    place = max(1, len(points) * (count // 2) // count)
    cut = int(np.clip((along[place - 1] + along[place] + 1) // 2, along[0] + 1, along[-1]))
    is_low = points[:, axis] < cut
    low, high = cut_in_two(window, axis, cut)
    yield from _pieces(points[is_low], low, count // 2)
    yield from _pieces(points[~is_low], high, count - count // 2)
