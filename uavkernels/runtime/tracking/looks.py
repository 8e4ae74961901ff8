"""Chooses where to look in each frame: around the tracks, and at the next part of a sweep."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from uavkernels.data.boxes import centre
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.passes import LADDERS, LEAST_SIDE, Pass, Size, choose_passes
from uavkernels.runtime.tracking.motion import Motion
from uavkernels.runtime.tracking.views import View, count_pixels

SWEEP_TILE_PIXELS = 2**18  # At most. Smaller parts spread the work more evenly, but overlap more.
# In pixels. Little is needed, as even a piece of an object gets a window in the next frame.
SWEEP_OVERLAP = 32
CONTEXT = 24  # The pixels around an object that its window must show too.
# A pixel costs more in a small input, so from this share of a whole scan's pixels on, that is run.
WORTHWHILE_SHARE = 0.8
# More tracks in a window of the least size might use up its queries, which a whole scan deals with.
MOST_IN_A_WINDOW = 8


class Looks:
    """Plans the views of frames of one size.

    Args:
        picture: The frames' width and height.
        settings: The model's tiling and scale.
        sweep: The seconds in which every part of the picture is looked at.
    """

    def __init__(self, picture: tuple[int, int], settings: InferenceSettings, sweep: float) -> None:
        self.picture, self._settings, self._sweep = picture, settings, sweep
        passes = choose_passes(picture[::-1], settings)
        self._most_pixels = WORTHWHILE_SHARE * sum(each.count_pixels() for each in passes)
        self._window_size = (LEAST_SIDE, LEAST_SIDE) if settings.any_size else settings.size
        self._parts = deque(self._sweep_parts(passes))
        self._parts_due = 0.0

    def choose(self, motions: Sequence[Motion], step: float) -> list[View] | None:
        """Return a frame's views, or None if it is to be scanned whole.

        Args:
            motions: Where the tracks are expected in it.
            step: The seconds since the frame before.
        """
        # A model that stretches whole pictures knows objects at no other scale.
        if step >= self._sweep or not self._settings.tiled:
            self._parts_due = 0.0
            return None
        self._parts_due += len(self._parts) * step / self._sweep
        views = []
        while self._parts_due > 1 - 1e-6:
            views += self._parts[0]
            self._parts.rotate(-1)
            self._parts_due -= 1

        pixels = count_pixels(views)
        most_inside = MOST_IN_A_WINDOW * min(self._window_size) / LEAST_SIDE
        for window, inside in self._windows(motions, list(views)):
            views.append(window)
            pixels += math.prod(window.size)
            if inside > most_inside or pixels > self._most_pixels:
                return None
        return None if pixels > self._most_pixels else views

    def _sweep_parts(self, passes: Sequence[Pass]) -> list[list[View]]:
        """Return each tile of the finest pass as a part, and the coarse passes as one more."""
        finest, *coarser = passes
        if self._settings.any_size:
            finest = _in_small_tiles(finest.scene)
        shrink = 1 / self._settings.scale
        parts, coarse = [[view] for view in self._views(finest, shrink)], []
        for each in coarser:
            shrink *= each.step
            coarse += self._views(each, shrink)
        return [*parts, coarse] if coarse else parts

    def _views(self, scan: Pass, shrink: float) -> list[View]:
        windows = np.minimum((scan.grid().windows() * shrink).round(), self.picture * 2)
        return [View(tuple(window), scan.tile, shrink) for window in windows.astype(int).tolist()]

    def _windows(self, motions: Sequence[Motion], swept: list[View]) -> Iterator[tuple[View, int]]:
        """Yield windows that show what the sweep does not, each with the tracks that it holds."""
        by_shrink: dict[float, list[Motion]] = {}
        for motion in motions:
            by_shrink.setdefault(self._shrink_for(motion.side), []).append(motion)
        for shrink, alike in by_shrink.items():
            sides = np.minimum(np.multiply(self._window_size[::-1], shrink), self.picture).astype(
                int
            )
            needs = self._needs(alike, shrink, sides)
            left = needs
            for view in swept:
                if view.shrink == shrink:
                    left = left[~_lie_in(left, view.window)]
            while len(left) > 0:
                corner = centre(_group(left, sides)) - sides / 2
                corner = corner.round().astype(int).clip(0, self.picture - sides)
                window = (*corner.tolist(), *(corner + sides).tolist())
                inside = _lie_in(np.tile(centre(needs), 2), window).sum()
                yield View(window, self._window_size, shrink), int(inside)
                left = left[1:][~_lie_in(left[1:], window)]

    def _shrink_for(self, side: float) -> float:
        """Return the scale at which an object is of a size that the model knows, and fits well."""
        shrink = 1 / self._settings.scale
        if self._settings.object_side is not None:
            while side / shrink > min(self._settings.object_side, min(self._window_size) / 2):
                shrink *= 2
        return shrink

    def _needs(self, motions: list[Motion], shrink: float, sides: np.ndarray) -> np.ndarray:
        """Return the boxes (N, 4) that should be looked at, for the tracks within the picture."""
        centres = np.array([motion.centre for motion in motions])
        reaches = [[motion.side / 2 + 3 * math.sqrt(motion.variances()[0])] for motion in motions]
        halves = np.minimum(np.add(reaches, CONTEXT * shrink), sides / 2 - 1)
        needs = np.hstack([centres - halves, centres + halves]).clip(0, self.picture * 2)
        return needs[(needs[:, 2:] > needs[:, :2]).all(1)]


def _in_small_tiles(scene: Size) -> Pass:
    """Return the pass with the fewest pixels, of those whose tiles are small enough for a part."""
    passes = (
        Pass(1, scene, (height, width), (SWEEP_OVERLAP / height, SWEEP_OVERLAP / width))
        for height, width in itertools.product(LADDERS[-1], repeat=2)
        if height * width <= SWEEP_TILE_PIXELS
    )
    return min(passes, key=Pass.count_pixels)


def _lie_in(boxes: np.ndarray, window: Sequence[int]) -> np.ndarray:
    return ((boxes[:, :2] >= window[:2]) & (boxes[:, 2:] <= window[2:])).all(1)


def _group(boxes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return the box around the first box, and as many others as fit with it within the sides."""
    group = boxes[0]
    is_near = (np.abs(boxes[1:] - group) < sides[[0, 1, 0, 1]]).all(1)
    for box in boxes[1:][is_near]:
        low, high = np.minimum(group[:2], box[:2]), np.maximum(group[2:], box[2:])
        if (high - low < sides - 1).all():
            group = np.concatenate([low, high])
    return group
