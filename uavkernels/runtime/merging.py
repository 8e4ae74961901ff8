"""Adds the large objects of a coarse pass to what the finer passes found."""

import numpy as np

from uavkernels.data.boxes import iou, long_side
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.duplicates import pairs_within

SHARED_FROM = 0.5  # Of the finer pass's reach. From this size on, both passes report an object.
SAME_OBJECT_IOU = 0.5
PART_INSIDE = 0.7  # The share of a part's area that lies in the box of the whole.
# The pass that suits an object's size prevails if it scores at least this share of the other.
PREVAILING_SHARE = 0.6
LEAST_FLOCK = 8  # So many surer boxes inside a large one are not its rotors or wings.


def add_coarse_pass(
    fine: DetectionArrays, coarse: DetectionArrays, reach: float
) -> DetectionArrays:
    """Merge two passes, so that each object has one box and none on its parts.

    Args:
        fine: What the finer passes found.
        coarse: What the next pass found, in the same pixels.
        reach: The long side up to which the finer passes know objects.

    Returns:
        The boxes of both that are kept, in no order.
    """
    coarse = coarse.take(long_side(coarse.boxes) >= SHARED_FROM * reach)
    if len(coarse.scores) == 0:
        return fine
    # Each pair is a coarse box, and a fine one whose centre is near enough to lie in it.
    outer, inner = pairs_within(coarse.boxes, fine.boxes, long_side(coarse.boxes) / 2)
    whole, piece = coarse.take(outer), fine.take(inner)
    is_alike = whole.labels == piece.labels
    is_same = is_alike & (iou(piece.boxes, whole.boxes) > SAME_OBJECT_IOU)
    is_part = is_alike & (iou(piece.boxes, whole.boxes, within=True) > PART_INSIDE)
    rivals = is_same | is_part

    # Within its reach, the finer pass draws the tighter boxes.
    is_needless = np.zeros(len(coarse.scores), bool)
    in_reach = long_side(whole.boxes) <= reach
    is_needless[outer[rivals & in_reach & (piece.scores >= PREVAILING_SHARE * whole.scores)]] = True
    is_flock = np.bincount(outer, is_part & (piece.scores > whole.scores))[outer] >= LEAST_FLOCK
    prevails = ~is_needless[outer] & ~is_flock & (whole.scores >= PREVAILING_SHARE * piece.scores)
    is_absorbed = np.zeros(len(fine.scores), bool)
    is_absorbed[inner[rivals & prevails]] = True

    # An object that both passes found keeps the better score, whichever box stays.
    fine_scores, coarse_scores = fine.scores.copy(), coarse.scores.copy()
    np.maximum.at(fine_scores, inner[is_same], whole.scores[is_same])
    np.maximum.at(coarse_scores, outer[is_same & prevails], piece.scores[is_same & prevails])
    kept = (
        fine._replace(scores=fine_scores).take(~is_absorbed),
        coarse._replace(scores=coarse_scores).take(~is_needless),
    )
    return DetectionArrays(*map(np.concatenate, zip(*kept, strict=True)))
