"""VisDrone's rule for which boxes its ignored regions cover."""

import numpy as np


def _whole_pixels(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The left and top, and the sides: rounded as MATLAB does, and raised to at least 1."""
    stated = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    rounded = np.floor(stated.round(6) + 0.5).clip(1)
    return rounded[:, :2], rounded[:, 2:]


def is_covered(boxes: np.ndarray, regions: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Whether the regions of an image of (width, height) cover at least half of each box."""
    corner, sides = _whole_pixels(regions)
    # The benchmark paints pixels x to x + w, counted from 1, but counts x + 1 to x + w of a box.
    low, high = np.minimum(corner - 1, size), np.minimum(corner + sides, size)
    # The mask is constant between the regions' edges, so those cells stand in for its pixels.
    xs, ys = (np.unique([low[:, axis], high[:, axis]]) for axis in (0, 1))
    mask = np.zeros((len(ys) - 1, len(xs) - 1))
    for (x0, y0), (x1, y1) in zip(low, high, strict=True):
        mask[slice(*ys.searchsorted([y0, y1])), slice(*xs.searchsorted([x0, x1]))] = 1

    corner, sides = _whole_pixels(boxes)
    across, down = (
        np.diff(edges.clip(corner[:, [axis]], (corner + sides)[:, [axis]]))
        for axis, edges in enumerate((xs, ys))
    )
    return 2 * (down @ mask * across).sum(1) >= sides.prod(1)
