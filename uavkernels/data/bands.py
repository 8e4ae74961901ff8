"""Checks a choice of a TIFF's bands."""

from collections.abc import Sequence
from numbers import Integral

from uavkernels.errors import InputError


def checked_bands(bands: Sequence[int]) -> tuple[int, ...]:
    """Return the number of a band for grey, or those for red, green and blue, counted from 1."""
    is_list = isinstance(bands, Sequence) and len(bands) in (1, 3)
    if not is_list or not all(isinstance(band, Integral) and band >= 1 for band in bands):
        raise InputError(f"bands must list one or three numbers from 1 on, not {bands!r}")
    return tuple(map(int, bands))
