"""Cuts a scene into overlapping tiles, and merges what was found in them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from uavkernels.data.boxes import iou
from uavkernels.data.dataset import DetectionArrays

EDGE_SHARE = 0.015  # Of a tile's side: a box that comes this near a seam may be cut by it.
SAME_OBJECT_IOU = 0.5


def count_tiles(length: int, tile: int, overlap: float) -> int:
    """Return how many tiles cover a length, if they overlap by at least a share of their side."""
    return 1 + math.ceil(max(0, length - tile) / (tile * (1 - overlap)))


def _starts(length: int, tile: int, overlap: float) -> np.ndarray:
    count = count_tiles(length, tile, overlap)
    return np.linspace(0, max(0, length - tile), count).round().astype(int)


class TileGrid:
    """Spreads tiles evenly over a scene.

    Args:
        scene: The scene's height and width.
        tile: A tile's height and width.
        overlap: The least share of its side that a tile has in common with the next, or a share
            of its height and one of its width.
        margin: How near a seam, in pixels, a box counts as cut. By default it follows the tile.
    """

    def __init__(
        self,
        scene: tuple[int, int],
        tile: tuple[int, int],
        overlap: float | tuple[float, float],
        margin: float | None = None,
    ) -> None:
        self._scene, self._tile = np.array(scene[::-1]), np.array(tile[::-1])
        self._margin = EDGE_SHARE * self._tile if margin is None else np.full(2, margin)
        overlaps = np.broadcast_to(overlap, 2)[::-1]
        self._starts = list(map(_starts, self._scene, self._tile, overlaps))
        self._columns, self._rows = map(len, self._starts)
        self.origins = np.stack(np.meshgrid(*self._starts), axis=-1).reshape(-1, 2)

    def windows(self) -> np.ndarray:
        """Return each tile's left, top, right and bottom (N, 4), cut off where the scene ends."""
        return np.hstack([self.origins, np.minimum(self.origins + self._tile, self._scene)])

    def merge(self, per_tile: Sequence[DetectionArrays]) -> DetectionArrays:
        """Return one box in scene coordinates for each object, from boxes in each tile's own.

        Only neighbouring tiles are compared, so the time grows with the scene's area.
        """
        tiles, cuts, keeps = zip(*map(self._place, range(len(per_tile)), per_tile), strict=True)
        firsts = np.cumsum([0] + [len(found.scores) for found in tiles])
        pairs = [np.zeros((2, 0), dtype=int)]
        # Needless boxes are paired too, or their partners would pair with a close neighbour.
        for a, b in self._neighbours():
            low = np.maximum(self.origins[a], self.origins[b])
            high = np.minimum(self.origins[a], self.origins[b]) + self._tile
            pairs.append(_same_objects(tiles[a], tiles[b], low, high) + firsts[[a, b], None])
        links, keep = np.hstack(pairs), np.concatenate(keeps)
        found = DetectionArrays(*map(np.concatenate, zip(*tiles, strict=True))).take(keep)
        kept_links = (keep.cumsum() - 1)[links[:, keep[links].all(0)]]
        return _join(found, np.concatenate(cuts)[keep], kept_links)

    def _place(
        self, index: int, found: DetectionArrays
    ) -> tuple[DetectionArrays, np.ndarray, np.ndarray]:
        """Return a tile's boxes in the scene, which sides a seam cuts, and which are needed.

        A cut box is needless if the tile across the seam sees all of it, and so more of its object.
        """
        origin, margin = self.origins[index], self._margin
        boxes = np.minimum(found.boxes + np.tile(origin, 2), np.tile(self._scene, 2))
        keep = (boxes[:, 2:] > boxes[:, :2]).all(1)
        cut = np.zeros(boxes.shape, dtype=bool)
        for axis, place in enumerate((index % self._columns, index // self._columns)):
            starts, side, near = self._starts[axis], self._tile[axis], margin[axis]
            low, high = boxes[:, axis], boxes[:, axis + 2]
            if place > 0:
                cut[:, axis] = low < starts[place] + near
                keep &= ~(cut[:, axis] & (high < starts[place - 1] + side - 2 * near))
            if place + 1 < len(starts):
                cut[:, axis + 2] = high > starts[place] + side - near
                keep &= ~(cut[:, axis + 2] & (low > starts[place + 1] + 2 * near))
        return found._replace(boxes=boxes), cut, keep

    def _neighbours(self) -> Iterator[tuple[int, int]]:
        """Yield each pair of tiles that overlap, once."""
        reach_x, reach_y = (
            int((s < side).sum()) for s, side in zip(self._starts, self._tile, strict=True)
        )
        for a, origin in enumerate(self.origins):
            row, column = divmod(a, self._columns)
            for y in range(row, min(self._rows, row + reach_y + 1)):
                for x in range(max(0, column - reach_x), min(self._columns, column + reach_x + 1)):
                    b = y * self._columns + x
                    if b > a and (np.abs(self.origins[b] - origin) < self._tile).all():
                        yield a, b


def _same_objects(
    a: DetectionArrays, b: DetectionArrays, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return (2, N) pairs of boxes that agree within the region that both tiles see."""
    (rows, first), (columns, second) = (_parts_within(found.boxes, low, high) for found in (a, b))
    if len(rows) == 0 or len(columns) == 0:
        return np.zeros((2, 0), dtype=int)
    overlap = iou(first[:, None], second)
    plausible = (overlap > SAME_OBJECT_IOU) & (a.labels[rows, None] == b.labels[columns])
    fit = plausible * overlap * a.scores[rows, None] * b.scores[columns]
    left, right = linear_sum_assignment(fit, maximize=True)
    return np.array([rows[left], columns[right]])[:, fit[left, right] > 0]


def _parts_within(
    boxes: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the boxes that reach into a region, and their parts inside it."""
    starts, ends = np.maximum(boxes[:, :2], low), np.minimum(boxes[:, 2:], high)
    rows = (ends > starts).all(1).nonzero()[0]
    return rows, np.concatenate([starts, ends], axis=1)[rows]


def _join(found: DetectionArrays, cut: np.ndarray, links: np.ndarray) -> DetectionArrays:
    """Return one box for each group of linked boxes, with the best of their scores."""
    if links.size == 0:
        return found
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(len(cut),) * 2)
    count, group = connected_components(graph, directed=False)
    scores, labels = np.zeros(count, found.scores.dtype), np.zeros(count, found.labels.dtype)
    np.maximum.at(scores, group, found.scores)
    labels[group] = found.labels

    # Each side is the weighted mean of the views that show it, or else the outermost cut.
    weights = found.scores[:, None] * ~cut
    totals, sums = np.zeros((count, 4)), np.zeros((count, 4))
    np.add.at(totals, group, weights)
    np.add.at(sums, group, weights * found.boxes)
    outward = np.array([-1, -1, 1, 1])
    outermost = np.full((count, 4), -np.inf)
    np.maximum.at(outermost, group, found.boxes * outward)
    return DetectionArrays(
        np.divide(sums, totals, out=outermost * outward, where=totals > 0), scores, labels
    )
