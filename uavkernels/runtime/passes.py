"""Chooses the scales at which a picture is scanned, and the tiles that cover it at each."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from uavkernels.data.tiling import TileGrid, count_tiles
from uavkernels.runtime.card import InferenceSettings

Size = tuple[int, int]  # Height and width.

MOST_PIXELS = 1.3  # What all passes may hand the network, over the finest pass's own pixels.
SIDE_STEP = 32  # The networks' coarsest stride.
LEAST_SIDE = 192  # A window of a local network, which was trained on nothing smaller.
LARGEST_SIDE = 2048  # A pixel costs about the same in any tile, but memory grows with the tile.
MOST_OVERLAP = 144  # More would break the limit on pixels. Larger objects are joined from pieces.
SEAM_MARGIN = 3  # In pixels. A local network's boxes are no less exact on a larger tile.
# The sides that a tile may have. Each new shape costs a plan, so the shortest list that keeps to
# the limit on pixels is taken.
LADDERS: tuple[Sequence[int], ...] = (
    (192, 288, 384, 512, 640, 736, 896, 1088, 1280, 1536, 1728, 1920, 2048),
    range(LEAST_SIDE, LARGEST_SIDE + 1, 2 * SIDE_STEP),
    range(LEAST_SIDE, LARGEST_SIDE + 1, SIDE_STEP),
)

STEP = 4  # Each pass shrinks the one before it by this factor,
LONGEST_LAST_STEP = 6  # but the last only as far as it must, and further if that spares a pass.
# The largest object that is sought, over the picture's long side and over its short side.
LARGEST_OBJECT = (0.9, 3)


_shared_grid = lru_cache(maxsize=64)(TileGrid)  # A video's frames all have the same.


class Pass(NamedTuple):
    """Describes one scan of a picture.

    Attributes:
        step: The whole factor by which it shrinks the picture of the pass before it.
        scene: The size of its own picture.
        tile: The size of its inputs.
        overlap: The least share of their height and of their width that neighbours have in common.
        margin: How near a seam, in pixels, a box counts as cut. With None it follows the tile.
    """

    step: int
    scene: Size
    tile: Size
    overlap: tuple[float, float]
    margin: float | None = None

    def grid(self) -> TileGrid:
        """Return the tiles."""
        return _shared_grid(self.scene, self.tile, self.overlap, self.margin)

    def count_pixels(self) -> int:
        """Return the pixels in all of its inputs."""
        counts = map(count_tiles, self.scene, self.tile, self.overlap)
        return math.prod(counts) * math.prod(self.tile)


@lru_cache(maxsize=64)
def choose_passes(
    picture: Size, settings: InferenceSettings, recurs: bool = False
) -> tuple[Pass, ...]:
    """Return the passes over a picture of this height and width, the finest first.

    If the size `recurs`, tiles that fit it as closely as any can repay their plans.
    """
    overlap = settings.tile_overlap, settings.tile_overlap
    if not settings.tiled:
        return (Pass(1, settings.size, settings.size, overlap),)
    height, width = (max(1, round(side * settings.scale)) for side in picture)
    scenes = _scenes((height, width), settings.object_side)
    if not settings.any_size:
        return tuple(Pass(step, scene, settings.size, overlap) for step, scene in scenes)

    shared = shared_pixels(settings)
    if settings.tile is not None:
        finest = Pass(*scenes[0], (settings.tile, settings.tile), overlap)
        sides = [side for side in LADDERS[0] if side <= max(settings.tile, LEAST_SIDE)]
        return finest, *(_fitted(step, scene, shared, sides) for step, scene in scenes[1:])
    for fine, coarse in itertools.product(LADDERS[-1:] if recurs else LADDERS, repeat=2):
        passes = tuple(
            _fitted(step, scene, shared, fine if step == 1 else coarse) for step, scene in scenes
        )
        if sum(each.count_pixels() for each in passes) <= MOST_PIXELS * height * width:
            return passes
    return passes


def shared_pixels(settings: InferenceSettings) -> int:
    """Return the pixels that a fitted tile has in common with the next."""
    return min(settings.object_side or min(settings.size) // 2, MOST_OVERLAP)


def input_size(window: Size, settings: InferenceSettings) -> Size:
    """Return the size of the input that holds a part of a tile."""
    if not (settings.tiled and settings.any_size):
        return settings.size
    sides = [*LADDERS[0], settings.tile or LARGEST_SIDE]
    height, width = (min(side for side in sides if side >= length) for length in window)
    return height, width


def _scenes(finest: Size, object_side: int | None) -> list[tuple[int, Size]]:
    """Return each pass's step and picture size, until any object is small enough to be known."""
    scenes = [(1, finest)]
    if object_side is None:
        return scenes
    largest = min(LARGEST_OBJECT[0] * max(finest), LARGEST_OBJECT[1] * min(finest))
    while largest > object_side:
        needed = math.ceil(largest / object_side)
        step = needed if needed <= LONGEST_LAST_STEP else STEP
        height, width = scenes[-1][1]
        scenes.append((step, (math.ceil(height / step), math.ceil(width / step))))
        largest /= step
    return scenes


def _fitted(step: int, scene: Size, shared: int, ladder: Sequence[int]) -> Pass:
    """Return the pass with the fewest pixels, of those whose tiles share `shared` pixels."""

    def best_side(length: int) -> int:
        return min(ladder, key=lambda side: side * count_tiles(length, side, shared / side))

    height, width = map(best_side, scene)
    return Pass(step, scene, (height, width), (shared / height, shared / width), SEAM_MARGIN)
