"""Tells when an input holds more objects than the network has queries for."""

import math
from typing import NamedTuple

import numpy as np

from uavkernels.data.boxes import long_side
from uavkernels.data.dataset import DetectionArrays
from uavkernels.runtime.passes import Size

# These are fixed, so that the boxes do not depend on the threshold.
OBJECT_SCORE = 0.3  # From this score on, a box counts as an object.
FULL_SHARE = 0.9  # With this share of the queries spent, objects are likely to have got none.
# A model that proposes duplicates spends more queries on its surest objects than on the others,
# so it may lose faint ones from this share on.
TIGHT_SHARE = 0.7
QUERIES_PER_OBJECT = 3  # What such a model spends.
MOST_QUERIES_PER_OBJECT = 8  # One large object may draw every query, and is no crowd.

PART_SHARE = 9 / 16  # Of a side. Two such parts have an eighth of it in common.
LEAST_PART, LEAST_PART_IN_OBJECTS = 32, 3  # A part's side, in pixels and in objects.


class Crowd(NamedTuple):
    """Describes the objects in an input that is short of queries.

    Attributes:
        object_side: The median of their long sides.
        is_full: Whether the queries are all but used up.
    """

    object_side: float
    is_full: bool


def find_crowd(
    proposed: DetectionArrays, distinct: DetectionArrays, queries: int, has_duplicates: bool
) -> Crowd | None:
    """Find out whether an input is short of queries.

    Args:
        proposed: The queries' boxes. Weak ones may be left out.
        distinct: Those that are left without duplicates.
        queries: How many queries the input had.
        has_duplicates: Whether the model proposes each object several times.

    Returns:
        The crowd, or None if there were enough queries.
    """
    objects = distinct.boxes[distinct.scores >= OBJECT_SCORE]
    if len(objects) < max(2, queries / MOST_QUERIES_PER_OBJECT):
        return None
    spent, limit = int((proposed.scores >= OBJECT_SCORE).sum()), FULL_SHARE
    if has_duplicates:
        spent, limit = max(spent, QUERIES_PER_OBJECT * len(objects)), TIGHT_SHARE
    if spent < limit * queries:
        return None
    return Crowd(float(np.median(long_side(objects))), spent >= FULL_SHARE * queries)


def part_size(window: Size, object_side: float) -> Size | None:
    """Return the size of a crowded window's parts, or None if they would not hold its objects."""
    least = max(LEAST_PART, LEAST_PART_IN_OBJECTS * object_side)
    height, width = (
        math.ceil(side * PART_SHARE) if side * PART_SHARE >= least else side for side in window
    )
    return None if (height, width) == window else (height, width)
