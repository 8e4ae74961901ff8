"""Finds where a model raises false alarms in its training images, so that crops can go there."""

import numpy as np
from rich.progress import Progress

from uavkernels.data.boxes import iou
from uavkernels.data.dataset import DetectionArrays, Marks, Split
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.training.evaluation import find_in_split
from uavkernels.models.training.ranks import Ranks

LEAST_SCORE = 0.08
MOST_IN_AN_IMAGE = 12
LABELLED_SHARE = 0.2  # A box with more of its area in a label is a poor box, and no false alarm.

NO_ALARMS = Marks(np.zeros(0, int), np.zeros((0, 4)), np.zeros(0))


def mine_false_alarms(
    detector: Detector, split: Split, earlier: Marks, bars: Progress, ranks: Ranks
) -> Marks:
    """Return the false alarms in every image, with their scores as values.

    The `earlier` ones stay at half their score, or the model would unlearn and relearn them.
    """
    parts = [NO_ALARMS]
    for index, found in enumerate(find_in_split(detector, split, bars, ranks)):
        new, old = _away_from_labels(found, split, index), earlier.in_image(index)
        is_gone = ~(iou(old.boxes[:, None], new.boxes) > 0.3).any(1)
        boxes = np.vstack([new.boxes, old.boxes[is_gone]])
        scores = np.concatenate([new.scores, old.values[is_gone] / 2])
        worst = np.argsort(-scores, kind="stable")[:MOST_IN_AN_IMAGE]
        parts.append(Marks(np.full(len(worst), index), boxes[worst], scores[worst]))
    return Marks(*map(np.concatenate, zip(*parts, strict=True)))


def _away_from_labels(found: DetectionArrays, split: Split, index: int) -> DetectionArrays:
    found = found.take(found.scores >= LEAST_SCORE)
    labelled = np.vstack([split.boxes[split.rows(index)], split.regions_of(index)])
    shares = iou(found.boxes[:, None], labelled, within=True)
    return found.take(shares.max(1, initial=0) <= LABELLED_SHARE)
