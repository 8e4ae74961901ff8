"""Reports each object once, though the sections on both sides of a seam may find it."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from uavkernels.data.boxes import centre, iou, long_side
from uavkernels.data.dataset import NO_DETECTIONS, DetectionArrays
from uavkernels.data.duplicates import TWO_LABELS_IOU, TWO_LABELS_PIXELS
from uavkernels.data.frames import Window
from uavkernels.data.tiling import SAME_OBJECT_IOU
from uavkernels.runtime.sections.layout import Place
from uavkernels.runtime.sections.parts import concatenate

# Two sections may disagree on an object's centre by this share of its side, and so many pixels.
SLACK_SHARE, SLACK_PIXELS = 0.15, 2
_WAITING_SLACKS = 4  # A box within so many slacks of another core may be found there too.
_OUTWARD = np.array([-1, -1, 1, 1])


class Seams:
    """Holds back the boxes near a seam, until the sections beyond it have been scanned.

    Args:
        size: The width and height of the whole picture.
        has_duplicates: Whether the model may give one object boxes of two classes.
    """

    def __init__(self, size: tuple[int, int], has_duplicates: bool) -> None:
        self.size, self._has_duplicates = size, has_duplicates
        self._held = NO_DETECTIONS
        self._views = np.zeros((0, 4))  # For each held box, all that its sections have seen.

    def add(self, found: DetectionArrays, place: Place) -> DetectionArrays:
        """Take in the next section's boxes, row by row, and return those that are now final."""
        found = found.take(_centred_in(found.boxes, place.core, _slack(found.boxes)))
        is_inner = (_surroundings(found.boxes) * _OUTWARD <= place.core * _OUTWARD).all(1)
        self._hold(found.take(~is_inner), place)

        _, top, right, bottom = place.core
        reach_right, reach_down = _surroundings(self._held.boxes)[:, 2:].T
        waits = (reach_down > bottom) & (bottom < self.size[1])
        waits |= (reach_down > top) & (reach_right > right) & (right < self.size[0])
        released = self._held.take(~waits)
        self._held, self._views = self._held.take(waits), self._views[waits]
        return concatenate([found.take(is_inner), released])

    def _hold(self, new: DetectionArrays, place: Place) -> None:
        """Join each new box to the held one of its object, or else hold it too."""
        held, views = self._held, self._views
        is_unmatched = np.ones(len(new.scores), bool)
        is_owned = _centred_in(new.boxes, place.core, 0)
        for old, own in zip(*self._match(new, place.view), strict=True):
            is_unmatched[own] = False
            if is_owned[own]:  # The section that has its centre sees the object best.
                held.boxes[old] = _extended(new.boxes[own], place.view, held.boxes[old])
            else:
                held.boxes[old] = _extended(held.boxes[old], views[old], new.boxes[own])
            if new.scores[own] > held.scores[old]:
                held.scores[old], held.labels[old] = new.scores[own], new.labels[own]
            views[old] = _extended(views[old], views[old], np.array(place.view))
        self._held = concatenate([held, new.take(is_unmatched)])
        self._views = np.vstack([views, np.tile(place.view, (is_unmatched.sum(), 1))])

    def _match(self, new: DetectionArrays, view: Window) -> tuple[np.ndarray, np.ndarray]:
        """Pair held and new boxes one to one, if they agree in the region that both have seen."""
        rows = np.flatnonzero(iou(self._held.boxes, np.array(view)) > 0)
        held = self._held.take(rows)
        first = _clipped(held.boxes, np.array(view))[:, None]
        second = _clipped(new.boxes, self._views[rows, None])
        overlap = iou(first, second)
        edges_agree = (overlap > 0) & (np.abs(first - second) <= TWO_LABELS_PIXELS).all(-1)
        is_same = np.where(
            held.labels[:, None] == new.labels,
            edges_agree | (overlap > SAME_OBJECT_IOU),
            self._has_duplicates & (edges_agree | (overlap > TWO_LABELS_IOU)),
        )
        fit = is_same * overlap * held.scores[:, None] * new.scores
        old, own = linear_sum_assignment(fit, maximize=True)
        is_pair = is_same[old, own]
        return rows[old[is_pair]], own[is_pair]


def _slack(boxes: np.ndarray) -> np.ndarray:
    return SLACK_SHARE * long_side(boxes)[:, None] + SLACK_PIXELS


def _surroundings(boxes: np.ndarray) -> np.ndarray:
    return boxes + _WAITING_SLACKS * _slack(boxes) * _OUTWARD


def _centred_in(boxes: np.ndarray, window: Window, slack: np.ndarray | float) -> np.ndarray:
    centres = centre(boxes)
    return ((centres + slack >= window[:2]) & (centres - slack < window[2:])).all(1)


def _clipped(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return np.minimum(boxes * _OUTWARD, windows * _OUTWARD) * _OUTWARD


def _extended(box: np.ndarray, view: Window | np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return a box with those sides of another that lie beyond the view in which it was found."""
    return np.where(other * _OUTWARD > view * _OUTWARD, other, box)
