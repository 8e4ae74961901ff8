"""Chooses where to look in each frame: around the tracks, and at the next part of a sweep."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from uavkernels.data.frames import Window
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.passes import LADDERS, LEAST_SIDE, Pass, Size, choose_passes, input_size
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
        self._window_size = input_size((LEAST_SIDE, LEAST_SIDE), settings)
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
        if self._settings.any_size and self._settings.tile is None:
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
            width = min(int(self._window_size[1] * shrink), self.picture[0])
            height = min(int(self._window_size[0] * shrink), self.picture[1])
            needs = [self._need(motion, shrink, width, height) for motion in alike]
            needs = [need for need in needs if need[0] < need[2] and need[1] < need[3]]
            left = needs
            for view in swept:
                if view.shrink == shrink:
                    left = [need for need in left if not _lies_in(need, view.window)]
            while left:
                x0, y0, x1, y1 = _group(left, width, height)
                x = min(max((x0 + x1 - width) // 2, 0), self.picture[0] - width)
                y = min(max((y0 + y1 - height) // 2, 0), self.picture[1] - height)
                window = x, y, x + width, y + height
                inside = sum(_has_centre_in(need, window) for need in needs)
                yield View(window, self._window_size, shrink), inside
                left = [need for need in left if not _lies_in(need, window)]

    def _shrink_for(self, side: float) -> float:
        """Return the scale at which an object is of a size that the model knows, and fits well."""
        shrink = 1 / self._settings.scale
        if self._settings.object_side is not None:
            while side / shrink > min(self._settings.object_side, min(self._window_size) / 2):
                shrink *= 2
        return shrink

    def _need(self, motion: Motion, shrink: float, width: int, height: int) -> Window:
        """Return what should be looked at for a track. Outside the picture, that is empty."""
        x, y = map(round, motion.centre.tolist())
        reach = round(motion.side / 2 + 3 * math.sqrt(motion.variances()[0]) + CONTEXT * shrink)
        across, down = min(reach, width // 2), min(reach, height // 2)
        right, bottom = min(x + across, self.picture[0]), min(y + down, self.picture[1])
        return max(x - across, 0), max(y - down, 0), right, bottom


def _in_small_tiles(scene: Size) -> Pass:
    """Return the pass with the fewest pixels, of those whose tiles are small enough for a part."""
    passes = (
        Pass(1, scene, (height, width), (SWEEP_OVERLAP / height, SWEEP_OVERLAP / width))
        for height, width in itertools.product(LADDERS[-1], repeat=2)
        if height * width <= SWEEP_TILE_PIXELS
    )
    return min(passes, key=Pass.count_pixels)


def _lies_in(box: Window, window: Window) -> bool:
    left, top, right, bottom = window
    return left <= box[0] and top <= box[1] and box[2] <= right and box[3] <= bottom


def _has_centre_in(box: Window, window: Window) -> bool:
    x, y = (box[0] + box[2]) // 2, (box[1] + box[3]) // 2
    return _lies_in((x, y, x, y), window)


def _group(boxes: list[Window], width: int, height: int) -> Window:
    """Return the box around the first box, and as many others as fit with it into this size."""
    group = boxes[0]
    for x0, y0, x1, y1 in boxes[1:]:
        both = min(group[0], x0), min(group[1], y0), max(group[2], x1), max(group[3], y1)
        if both[2] - both[0] <= width and both[3] - both[1] <= height:
            group = both
    return group
