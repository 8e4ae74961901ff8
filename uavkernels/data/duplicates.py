"""Non-maximum suppression that compares only boxes near each other, for scenes of any size."""

import numpy as np
from scipy.spatial import KDTree

from uavkernels.data import boxes
from uavkernels.data.dataset import DetectionArrays


def suppress_duplicates(found: DetectionArrays, iou: float) -> DetectionArrays:
    """Greedily drop each box that overlaps a better one of its class by more than `iou`."""
    found = found.take(np.argsort(-found.scores, kind="stable"))
    if len(found.scores) < 2:
        return found
    low, high = found.boxes[:, :2], found.boxes[:, 2:]
    # The centres of such a pair lie within this reach of the longer box's.
    reach = (1 - iou) * (high - low).max(1)
    near = KDTree((low + high) / 2).query_ball_point((low + high) / 2, reach, p=np.inf)
    pairs = np.array([np.repeat(np.arange(len(near)), list(map(len, near))), np.concatenate(near)])
    better, worse = np.sort(pairs[:, pairs[0] != pairs[1]], axis=0)

    clash = boxes.iou(found.boxes[better], found.boxes[worse]) > iou
    clash &= found.labels[better] == found.labels[worse]
    keep = np.ones(len(near), dtype=bool)
    for winner, loser in sorted(zip(better[clash].tolist(), worse[clash].tolist(), strict=True)):
        if keep[winner]:
            keep[loser] = False
    return found.take(keep)
