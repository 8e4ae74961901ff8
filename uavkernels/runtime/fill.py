"""Drops the boxes that a network makes up where a raster has no data."""

from collections.abc import Sequence

import numpy as np

from uavkernels.data.boxes import centre, long_side
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import Colour

# A box shows nothing if fill has its centre, this share of it, and this share of its surroundings.
# The last spares an object that has the fill's colour, such as a white car.
FILL_INSIDE, FILL_AROUND = 0.5, 0.25
_LEAST_SURROUNDINGS = 8  # In pixels.
_SAMPLES = 32  # Along a side of a box and its surroundings.


def off_the_fill(
    found: DetectionArrays, pixels: np.ndarray, colours: Sequence[Colour]
) -> DetectionArrays:
    """Return the detections in uint8 pixels (H, W, 3) that lie on no area of these colours."""
    if not colours:
        return found

    def is_fill(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """What lies outside the pixels counts as fill."""
        height, width, _ = pixels.shape
        columns, rows = x.clip(0, width - 1).astype(int), y.clip(0, height - 1).astype(int)
        is_outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
        return is_outside | (pixels[rows, columns][..., None, :] == colours).all(-1).any(-1)

    keep = ~is_fill(*centre(found.boxes).T)
    for index in np.flatnonzero(~keep):
        x0, y0, x1, y1 = box = found.boxes[index]
        margin = max(long_side(box) / 2, _LEAST_SURROUNDINGS)
        x = np.linspace(x0 - margin, x1 + margin, _SAMPLES)
        y = np.linspace(y0 - margin, y1 + margin, _SAMPLES)[:, None]
        fill, is_inside = is_fill(x, y), (x >= x0) & (x <= x1) & (y >= y0) & (y <= y1)
        is_filled = fill[is_inside].sum() >= FILL_INSIDE * is_inside.sum()
        keep[index] = not is_filled or fill[~is_inside].mean() < FILL_AROUND
    return found.take(keep)
