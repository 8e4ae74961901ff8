"""Divides a raster into sections, which are small enough to be scanned in memory."""

import math
from typing import NamedTuple

from uavkernels.data.frames import Window
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.passes import LARGEST_SIDE, STEP, shared_pixels

LONGEST_SECTION = 2 * LARGEST_SIDE  # With its overlap. Memory holds up to three at a time.
WIDEST_MARGIN = 512


class Place(NamedTuple):
    """Says where a section lies. Each of its windows contains the one before.

    Attributes:
        core: The part whose objects it reports. The cores cover the raster without overlap.
        near: What its finest pass covers. Neighbours have as much in common as tiles have.
        view: What it reads, and its coarser passes cover, so that they see larger objects whole.
    """

    core: Window
    near: Window
    view: Window


def lay_out(size: tuple[int, int], settings: InferenceSettings) -> list[list[Place]]:
    """Return the rows of sections that cover a picture of this width and height."""
    if not settings.tiled:
        return [[Place(*[(0, 0, *size)] * 3)]]
    sides = (settings.tile or LARGEST_SIDE,) * 2 if settings.any_size else settings.size[::-1]
    columns, rows = (_spans(*own, settings) for own in zip(size, sides, strict=True))

    def place(column: list[range], row: list[range]) -> Place:
        windows = zip(column, row, strict=True)
        return Place(*((x.start, y.start, x.stop, y.stop) for x, y in windows))

    return [[place(column, row) for column in columns] for row in rows]


def _spans(length: int, tile: int, settings: InferenceSettings) -> list[list[range]]:
    """Return each section's core, near window and view along one axis."""
    is_fitted = settings.any_size and settings.tile is None
    shared = shared_pixels(settings) if is_fitted else math.floor(tile * settings.tile_overlap)
    longest_core = max(1, (LONGEST_SECTION - shared) // (tile - shared)) * (tile - shared)
    count = max(1, math.ceil((length - shared) / longest_core))
    # All have one size, since each new size of tile costs a plan.
    core = math.ceil((length - shared) / count)
    reach = min(STEP * (settings.object_side or 0) // 2, WIDEST_MARGIN)
    margin = max(0, reach - shared // 2)

    def inside(start: int, extent: int) -> range:
        start = max(0, min(start, length - extent))
        return range(start, min(start + extent, length))

    seams = [0, *(number * core + shared // 2 for number in range(1, count)), length]
    return [
        [
            range(seams[number], seams[number + 1]),
            inside(number * core, core + shared),
            inside(number * core - margin, core + shared + 2 * margin),
        ]
        for number in range(count)
    ]
