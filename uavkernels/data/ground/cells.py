"""A part of a raster's ground, as flags on a grid whose size does not grow with the raster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from uavkernels.data.frames import Window

LEAST_CELL_SIDE = 4  # Pixels.
MOST_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class Area:
    """Holds a flag for each square cell. All coordinates are in the raster's own pixels.

    Attributes:
        flags: Booleans (rows, columns), which are never changed.
        side: The side of a cell.
        origin: The x and y of the first cell's corner.
    """

    flags: np.ndarray
    side: int
    origin: tuple[int, int] = (0, 0)

    @classmethod
    def empty(cls, size: tuple[int, int]) -> Self:
        """Return none of the ground of a raster with this width and height."""
        side = max(LEAST_CELL_SIDE, math.ceil(math.sqrt(math.prod(size) / MOST_CELLS)))
        return cls(np.zeros((math.ceil(size[1] / side), math.ceil(size[0] / side)), bool), side)

    @property
    def pixels(self) -> int:
        """Return how many pixels it covers."""
        return int(self.flags.sum()) * self.side**2

    def __or__(self, other: "Area") -> Self:
        return replace(self, flags=self.flags | other.flags)

    def __and__(self, other: "Area") -> Self:
        return replace(self, flags=self.flags & other.flags)

    def __sub__(self, other: "Area") -> Self:
        return replace(self, flags=self.flags & ~other.flags)

    def cleared(self) -> Self:
        """Return the same grid with no cell set."""
        return replace(self, flags=np.zeros_like(self.flags))

    def with_boxes(self, boxes: np.ndarray) -> Self:
        """Add every cell that one of the (N, 4) boxes reaches into."""
        flags = self.flags.copy()
        for left, top, right, bottom in self._cells_under(boxes).tolist():
            flags[top:bottom, left:right] = True
        return replace(self, flags=flags)

    def grown(self, pixels: int = 1) -> Self:
        """Add the cells that come within so many pixels of the area."""
        side = 1 + 2 * math.ceil(pixels / self.side)
        return replace(self, flags=ndimage.maximum_filter(self.flags, side))

    def within(self, window: Window) -> Self:
        """Return the cells that a window reaches into, as a smaller grid."""
        left, top, right, bottom = self._cells_under(np.array([window]))[0].tolist()
        origin = self.origin[0] + left * self.side, self.origin[1] + top * self.side
        return replace(self, flags=self.flags[top:bottom, left:right].copy(), origin=origin)

    def covers(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return which points lie in the area. Their x and y broadcast."""
        rows, columns = self.flags.shape
        # Points beyond the grid fall on the empty cells that are put around it.
        column = ((x - self.origin[0]) // self.side).clip(-1, columns).astype(int) + 1
        row = ((y - self.origin[1]) // self.side).clip(-1, rows).astype(int) + 1
        return np.pad(self.flags, 1)[row, column]

    def meets(self, boxes: np.ndarray) -> np.ndarray:
        """Return which of (N, 4) boxes reach into the area."""
        cells = self._cells_under(boxes).tolist()
        return np.array([self.flags[y0:y1, x0:x1].any() for x0, y0, x1, y1 in cells], bool)

    def parts_of(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find what lies in the area of each of (N, 4) boxes.

        Returns:
            The box (N, 4) around each such part, and the share (N,) of its box that it is.
        """
        parts, shares = boxes.astype(float), np.zeros(len(boxes))
        for index, (left, top, right, bottom) in enumerate(self._cells_under(boxes).tolist()):
            flags = self.flags[top:bottom, left:right]
            if not flags.any():
                continue
            x0, y0, x1, y1 = boxes[index]
            xs = (self.origin[0] + self.side * np.arange(left, right + 1)).clip(x0, x1)
            ys = (self.origin[1] + self.side * np.arange(top, bottom + 1)).clip(y0, y1)
            shares[index] = np.diff(ys) @ flags @ np.diff(xs) / ((x1 - x0) * (y1 - y0))
            rows, columns = _extent(flags)
            parts[index] = xs[columns.start], ys[rows.start], xs[columns.stop], ys[rows.stop]
        return parts, shares

    def windows(self, longest: float) -> Iterator[Window]:
        """Cover the area with windows that do not overlap, and have sides of at most `longest`."""
        if not self.flags.any():
            return
        rows, columns = _extent(self.flags)
        window = self._in_pixels(columns.start, rows.start, columns.stop, rows.stop)
        flags, most = self.flags[rows, columns], max(1, int(longest / self.side))
        if max(flags.shape) <= most:
            yield window
            return
        axis = int(flags.shape[0] > flags.shape[1])  # As in a window, 0 is x.
        cut = window[axis] + self.side * _best_cut(np.asarray(flags.any(axis)), most)
        for half in cut_in_two(window, axis, cut):
            yield from self.within(half).windows(longest)

    def as_text(self) -> str:
        """Return rectangles that are together exactly the area, as "left,top,right,bottom;..."."""
        return ";".join(",".join(map(str, window)) for window in self._rectangles())

    def _rectangles(self) -> Iterator[Window]:
        top_of: dict[tuple[int, int], int] = {}
        for row, flags in enumerate(np.pad(self.flags, ((0, 1), (1, 1)))):
            edges = np.flatnonzero(flags[1:] != flags[:-1]).tolist()
            runs = set(zip(edges[::2], edges[1::2], strict=True))
            for left, right in sorted(top_of.keys() - runs):
                yield self._in_pixels(left, top_of.pop((left, right)), right, row)
            top_of = dict.fromkeys(runs, row) | top_of

    def _cells_under(self, boxes: np.ndarray) -> np.ndarray:
        corners = (boxes.reshape(-1, 2, 2) - self.origin) / self.side
        cells = np.hstack([np.floor(corners[:, 0]), np.ceil(corners[:, 1])])
        return cells.clip(0, self.flags.shape[::-1] * 2).astype(int)

    def _in_pixels(self, left: int, top: int, right: int, bottom: int) -> Window:
        (x, y), side = self.origin, self.side
        return x + left * side, y + top * side, x + right * side, y + bottom * side


def cut_in_two(window: Window, axis: int, cut: int) -> tuple[Window, Window]:
    """Return the parts of a window before and after an x, or with axis 1 a y."""
    left, top, right, bottom = window
    if axis == 0:
        return (left, top, cut, bottom), (cut, top, right, bottom)
    return (left, top, right, cut), (left, cut, right, bottom)


def reach_into(boxes: np.ndarray, window: Window | np.ndarray) -> np.ndarray:
    """Return which of (N, 4) boxes have some area inside a window."""
    return np.all((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2]), axis=1)


def _extent(flags: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and the columns that hold all the flags that are set."""
    rows, columns = (np.flatnonzero(flags.any(axis)).tolist() for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _best_cut(is_used: np.ndarray, most: int) -> int:
    """Choose where to part a row of cells: in a gap near its middle, or else into equal pieces."""
    gaps = np.flatnonzero(~is_used)
    if len(gaps):
        return int(gaps[np.abs(gaps - len(is_used) / 2).argmin()])
    pieces = math.ceil(len(is_used) / most)
    return len(is_used) * (pieces // 2) // pieces
