"""Non-maximum suppression that compares only boxes near each other, for scenes of any size."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from uavkernels.data import boxes
from uavkernels.data.dataset import DetectionArrays

# Boxes of two classes are one object from this overlap on. In HIT-UAV's labels, a person and
# their bicycle overlap by 0.53 at most.
TWO_LABELS_IOU = 0.65
# One pixel takes much of a tiny box's overlap, so there it is enough that all edges are this near.
TWO_LABELS_PIXELS = 1.5
FEWEST_FOR_A_SWEEP = 2**13  # Among fewer pairs, as in one small tile, checking all is quicker.
FEW_PAIRS = 2**16  # Up to so many that are near along x, checking them is quicker than a tree.


def pairs_within(first: np.ndarray, second: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Find the boxes whose centres are near each other along both axes.

    Args:
        first: Boxes (N, 4).
        second: Boxes (M, 4).
        reach: For each of the first boxes, how far the other's centre may be from its own.

    Returns:
        The pairs (2, P), as an index into `first` above one into `second`.
    """
    centres, other_centres = boxes.centre(first), boxes.centre(second)
    (x, y), (other_x, other_y) = centres.T, other_centres.T
    if len(first) * len(second) < FEWEST_FOR_A_SWEEP:
        gaps = np.maximum(abs(x[:, None] - other_x), abs(y[:, None] - other_y))
        return np.array(np.nonzero(gaps <= reach[:, None]))
    by_x = other_x.argsort()
    # A pixel more, so that rounding here loses no pair.
    starts, ends = other_x[by_x].searchsorted([x - reach - 1, x + reach + 1])
    counts = np.maximum(ends - starts, 0)
    if (total := counts.sum()) <= FEW_PAIRS:
        own = np.arange(len(first)).repeat(counts)
        other = by_x[np.arange(total) + (ends - counts.cumsum())[own]]
        gaps = np.maximum(abs(x[own] - other_x[other]), abs(y[own] - other_y[other]))
        in_order = np.sort((own * len(second) + other)[gaps <= reach[own]])
        return np.array(np.divmod(in_order, len(second)))
    near = KDTree(other_centres).query_ball_point(centres, reach, p=np.inf)
    others = np.fromiter(itertools.chain.from_iterable(near), int)
    return np.array([np.repeat(np.arange(len(near)), list(map(len, near))), others])


def suppress_duplicates(found: DetectionArrays, iou: float) -> DetectionArrays:
    """Greedily drop each box that shows the same object as a better one.

    That is so if they are of one class and overlap by more than `iou`, or if they are of two
    classes and nearly coincide.
    """
    found = found.take(np.argsort(-found.scores, kind="stable"))
    if len(found.scores) < 2:
        return found
    # NumPy is several times quicker along a column of boxes than across its rows of four.
    corners = np.asfortranarray(found.boxes)
    # The centres of such a pair lie within this reach of the longer box's.
    reach = np.maximum((1 - iou) * boxes.long_side(corners), TWO_LABELS_PIXELS)
    own, other = pairs_within(corners, corners, reach)
    # A pair that both of its boxes reach is compared only once.
    once = (own < other) | (reach[own] > reach[other])
    own, other = own[once], other[once]
    better, worse = np.minimum(own, other), np.maximum(own, other)

    first, second = corners.T.take(better, 1).T, corners.T.take(worse, 1).T
    overlap = boxes.iou(first, second)
    clash = overlap > iou
    if (are_unlike := found.labels[better] != found.labels[worse]).any():
        edges_agree = (overlap > 0) & (np.abs(first - second) <= TWO_LABELS_PIXELS).all(1)
        clash = np.where(are_unlike, (overlap > max(iou, TWO_LABELS_IOU)) | edges_agree, clash)
    better, worse = better[clash], worse[clash]
    order = np.argsort(better)
    keep = [True] * len(found.scores)
    for winner, loser in zip(better[order].tolist(), worse[order].tolist(), strict=True):
        if keep[winner]:
            keep[loser] = False
    return found.take(np.array(keep))
