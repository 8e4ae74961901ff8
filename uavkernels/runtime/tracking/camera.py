"""Measures how far a panning or shaking camera has shifted the picture."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from uavkernels.data.frames import Frame

THUMBNAIL_PIXELS = 2**15  # About so many are compared.
# Each pixel of an edge has one vote, however sharp the edge is, so that a few dark birds do not
# outvote faint clouds. An edge is a step of more than the first, and counts in full at the second.
_NOISE, _EDGE = 1.5, 5.0  # In grey levels.
LEAST_VOTES = 0.004  # Of the pixels. With fewer, it may be the targets that have moved.
LEAST_AGREEMENT = 0.3  # The share of the edges that must coincide after the shift.
LEAST_SPREAD = 0.08  # Of a side, as a standard deviation. Edges that lie closer are one object's.
MOST_SHIFT = 0.25  # Of a side. Further off, it is more likely another edge of the same shape.


class _Thumbnail(NamedTuple):
    frame_size: tuple[int, int]
    edges: np.ndarray
    spectrum: np.ndarray


class CameraMotion:
    """Compares the edges in a thumbnail of each frame with those of the frame before."""

    def __init__(self) -> None:
        self._last: _Thumbnail | None = None

    def shift(self, frame: Frame) -> np.ndarray:
        """Return by how many pixels (x, y) the background has moved since the last frame.

        It is (0, 0) where that cannot be told, as against a blank sky or after a cut.
        """
        factor = max(1, round(math.sqrt(math.prod(frame.size) / THUMBNAIL_PIXELS)))
        if min(frame.size) < 8 * factor:
            return np.zeros(2)
        edges = _edges(frame.brightness(factor))
        shape = [fft.next_fast_len(side, real=True) for side in edges.shape]
        last, self._last = self._last, _Thumbnail(frame.size, edges, fft.rfft2(edges, shape))
        if last is None or last.frame_size != frame.size:
            return np.zeros(2)

        votes = fft.irfft2(self._last.spectrum * last.spectrum.conj(), shape)  # For each shift.
        row, column = np.unravel_index(votes.argmax(), votes.shape)
        x, y = _peak(votes[row], column), _peak(votes[:, column], row)
        if max(abs(x) / edges.shape[1], abs(y) / edges.shape[0]) > MOST_SHIFT:
            return np.zeros(2)
        most_votes = math.sqrt(np.square(edges).sum() * np.square(last.edges).sum())
        if votes[row, column] < max(LEAST_AGREEMENT * most_votes, LEAST_VOTES * edges.size):
            return np.zeros(2)
        voters = np.maximum(edges * np.roll(last.edges, (round(y), round(x)), (0, 1)), 0)
        if max(_spread(voters.sum(0)), _spread(voters.sum(1))) < LEAST_SPREAD:
            return np.zeros(2)
        return factor * np.array([x, y])


def _spread(weights: np.ndarray) -> float:
    """Return the standard deviation of the places of weights, as a share of their number."""
    places, shares = np.arange(len(weights)) / len(weights), weights / max(weights.sum(), 1e-6)
    return math.sqrt(shares @ np.square(places - shares @ places))


def _edges(grey: np.ndarray) -> np.ndarray:
    """Return, from -1 to 1, how much brighter each pixel is than those around it."""
    pixels = grey.astype(np.float32)
    around = pixels[:-4, 2:-2] + pixels[4:, 2:-2] + pixels[2:-2, :-4] + pixels[2:-2, 4:]
    steps = pixels[2:-2, 2:-2] - around / 4
    return (steps.clip(-_EDGE, _EDGE) - steps.clip(-_NOISE, _NOISE)) / (_EDGE - _NOISE)


def _peak(votes: np.ndarray, place: int | np.integer) -> float:
    """Return the signed shift at the top of a parabola through a peak and its two neighbours."""
    count = len(votes)
    before, top, after = votes[place - 1], votes[place], votes[(place + 1) % count]
    offset = (after - before) / max(2 * (2 * top - before - after), 1e-6)
    return float((place + count // 2) % count - count // 2 + offset)
