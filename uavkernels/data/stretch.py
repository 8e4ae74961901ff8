"""Stretches pixels of more than 8 bits, so that their own range fills 0 to 255."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

_CUSTOMARY_NO_DATA = -9999
_LARGEST_REAL_VALUE = 1e38  # Programs fill what is empty with the largest float, such as 3.4e38.
# The range leaves out the very extremes, or one dead pixel of a sensor would flatten the rest.
_CLIPPED_SHARE = 1e-4
_MOST_VALUES_FOR_A_RANGE = 2**25
_VALUES_AT_ONCE = 2**22
# What lies inside a border must look like a scene, not like a few lights or a mask's levels.
_LEAST_SHARE_INSIDE_A_BORDER = 0.1
_FEWEST_LEVELS_INSIDE_A_BORDER = 16


@dataclass(frozen=True)
class Stretch:
    """Turns numbers into levels, alike in every part of a picture.

    Attributes:
        low: The value that becomes black.
        high: The value that becomes white.
        empty: The value of pixels that hold nothing, in the float type that is computed in.
        inverted: Whether black and white change places.
    """

    low: float
    high: float
    empty: np.floating
    inverted: bool

    def __call__(self, values: np.ndarray) -> Image.Image:
        """Return a grey picture of values (H, W, 1), or an RGB one of values (H, W, 3)."""
        part = values.astype(self.empty.dtype)
        is_empty = in_every_band(np.isnan(part) | (part == self.empty))
        np.fmin(np.fmax(part, self.low, out=part), self.high, out=part)
        part -= self.low
        part *= 255 / ((self.high - self.low) or 1)
        levels = part.round(out=part).astype(np.uint8)
        if self.inverted:
            levels = 255 - levels
        levels[is_empty] = 0
        return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def fit_stretch(sample: np.ndarray, no_data: float | None, inverted: bool) -> Stretch:
    """Return the stretch that suits a picture's pixels (N, bands). See `stretch` for the rest."""
    kind = np.result_type(sample.dtype, np.float32)
    with np.errstate(over="ignore"):
        empty = kind.type(_CUSTOMARY_NO_DATA if no_data is None else no_data)
    return Stretch(*_scene_range(sample.astype(kind), empty), empty, inverted)


def stretch(
    values: np.ndarray,
    *,
    no_data: float | None = None,
    visible: np.ndarray | None = None,
    inverted: bool = False,
) -> Image.Image:
    """Turn numbers of any range into an 8-bit picture, with one range for all its bands.

    Args:
        values: Integers or floats, as (H, W), (H, W, 1) or (H, W, 3).
        no_data: The value of pixels that hold nothing; -9999 by default. Such pixels, and NaNs,
            become black and do not count towards the range.
        visible: Booleans (H, W). Pixels that are false do not count towards the range.
        inverted: Whether the lowest value is white.

    Returns:
        An RGB image of the same size.
    """
    values = np.atleast_3d(values)
    height, width, bands = values.shape
    step = 1 + values.size // _MOST_VALUES_FOR_A_RANGE
    sample = values[::step].reshape(-1, bands)
    # An alpha band that hides everything is only unused.
    if visible is not None and visible[::step].any():
        sample = sample[visible[::step].ravel()]
    to_levels = fit_stretch(sample, no_data, inverted)

    # A few rows at a time, as a large scene leaves no room for a copy in floats.
    picture = Image.new("RGB", (width, height), None)
    rows = max(1, _VALUES_AT_ONCE // (width * bands))
    for top in range(0, height, rows):
        picture.paste(to_levels(values[top : top + rows]), (0, top))
    return picture


def in_every_band(flags: np.ndarray) -> np.ndarray:
    """Do as `flags.all(-1)` does, which is slow along so short an axis."""
    return np.logical_and.reduce([flags[..., band] for band in range(flags.shape[-1])])


def _scene_range(pixels: np.ndarray, empty: np.floating) -> tuple[float, float]:
    """Find the range of (N, bands) pixels, less no-data and any border that no tag declares."""
    known = (np.abs(pixels) < _LARGEST_REAL_VALUE) & (pixels != empty)
    if not known.any():
        return 0, 0
    # Such a border is filled with 0, or with some number far below it.
    fill = pixels.min(initial=np.inf, where=known)
    if fill <= 0:
        inside = pixels[known & ~in_every_band(pixels == fill)[:, None]]
        if inside.size >= _LEAST_SHARE_INSIDE_A_BORDER * known.sum():
            low, high = _range(inside)
            # Real values that reach 0 leave no gap there that is wider than their whole range.
            is_apart = low - fill > high - low
            if is_apart and np.unique(inside).size >= _FEWEST_LEVELS_INSIDE_A_BORDER:
                return low, high
    return _range(pixels[known])


def _range(values: np.ndarray) -> tuple[float, float]:
    """Find the values that become black and white. It reorders `values`."""
    low, high = np.quantile(values, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE], overwrite_input=True)
    return (values.min(), values.max()) if low == high else (low, high)
