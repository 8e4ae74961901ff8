"""Tells which ground of a raster was labelled, since the rest must not count as background."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from uavkernels.data.boxes import centre, long_side
from uavkernels.data.ground.cells import Area

# Among objects that lie at random, an empty square of three times the usual distance to the fourth
# neighbour is very rare. So a gap of that size is more likely ground that nobody has looked at.
NEIGHBOURS, GAP_IN_SPACINGS = 4, 3
WIDEST_GAP, WIDEST_MARGIN = 1024, 256  # Pixels.


def inside_outlines(size: tuple[int, int], polygons: Sequence[Sequence[np.ndarray]]) -> Area:
    """Return the ground in polygons, each a list of rings (N, 2), on a raster of this size."""
    from rasterio import Affine, features

    area = Area.empty(size)
    shapes = [
        {"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()] for ring in rings]}
        for rings in polygons
    ]
    inside = features.geometry_mask(shapes, area.flags.shape, Affine.scale(area.side), invert=True)
    return replace(area, flags=inside)


def around_labels(size: tuple[int, int], boxes: np.ndarray) -> Area:
    """Return the ground between and closely around (N, 4) boxes, on a raster of this size."""
    area = Area.empty(size)
    if len(boxes) == 0:
        return area
    centres, side = centre(boxes), float(np.median(long_side(boxes)))
    # Where there are too few labels, the distance is infinite.
    nearest, spacing = np.median(KDTree(centres).query(centres, [2, NEIGHBOURS + 1])[0], axis=0)
    # An unlabelled neighbour is unlikely to begin within half of the usual room between objects.
    margin = np.clip((nearest - side) / 2, 0, WIDEST_MARGIN)
    near = area.with_boxes(boxes + margin * np.array([-1, -1, 1, 1]))

    gap = max(min(GAP_IN_SPACINGS * spacing - 2 * margin, WIDEST_GAP), side)
    # The square must fit into a narrow raster too. Filters centre only those of odd sides.
    square = (np.minimum(math.ceil(gap / area.side), area.flags.shape) - 1) // 2 * 2 + 1
    is_no_gap = ndimage.maximum_filter(near.flags, square, mode="constant", cval=True)
    return replace(
        area, flags=ndimage.minimum_filter(is_no_gap, square, mode="constant", cval=True)
    )
