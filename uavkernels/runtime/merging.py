"""Adds the large objects of a coarse pass to what the finer passes found."""

import numpy as np

from uavkernels.data.boxes import area, iou, long_side
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.duplicates import pairs_within

SHARED_FROM = 0.375  # Of the finer pass's reach. From this size on, both passes report an object.
SAME_OBJECT_IOU = 0.5
PART_INSIDE = 0.7  # The share of a part's area that lies in the box of the whole.
# Of two boxes of one object, that of the pass which suits its size stays if it scores at least this
# share of the other.
SUITED_SHARE = 0.6
WHOLE_SHARE = 0.8  # A whole takes the place of a part if it scores at least this share of it.
LEAST_FLOCK = 5  # So many surer boxes inside a large one are not its rotors or wings.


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

    def total(values: np.ndarray) -> np.ndarray:
        """Add up the values of each coarse box's pairs, and give each pair its box's sum."""
        return np.bincount(outer, values)[outer]

    # Within its reach, the finer pass draws the tighter boxes.
    in_reach = long_side(whole.boxes) <= reach
    is_better = (is_same | is_part) & in_reach & (piece.scores >= SUITED_SHARE * whole.scores)
    # From afar, objects that lie side by side look like one.
    is_member = is_part & ~is_same & (whole.scores < WHOLE_SHARE * piece.scores)
    is_group = (total(is_member) > 1) & (
        total(is_member * area(piece.boxes)) > area(whole.boxes) / 2
    )
    is_needless = np.zeros(len(coarse.scores), bool)
    is_needless[outer[is_better | is_group]] = True

    is_flock = total(is_part & (piece.scores > whole.scores)) >= LEAST_FLOCK
    takes_same = is_same & (whole.scores >= SUITED_SHARE * piece.scores)
    absorbs = ~is_needless[outer] & (takes_same | (is_part & ~is_same & ~is_member & ~is_flock))
    is_absorbed = np.zeros(len(fine.scores), bool)
    is_absorbed[inner[absorbs]] = True

    # An object that both passes found keeps the better score, whichever box stays.
    fine_scores, coarse_scores = fine.scores.copy(), coarse.scores.copy()
    best_rival = np.zeros(len(coarse.scores))
    np.maximum.at(best_rival, outer, piece.scores * (is_same | is_part))
    inherits = is_same & is_better & (piece.scores >= best_rival[outer])
    np.maximum.at(fine_scores, inner[inherits], whole.scores[inherits])
    # So does a whole, or a threshold that a part would pass could leave nothing of the object.
    np.maximum.at(coarse_scores, outer[absorbs], piece.scores[absorbs])
    kept = (
        fine._replace(scores=fine_scores).take(~is_absorbed),
        coarse._replace(scores=coarse_scores).take(~is_needless),
    )
    return DetectionArrays(*map(np.concatenate, zip(*kept, strict=True)))
