"""Sums a comparison up in a benchmark's figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.metrics.comparison import FALSE, TRUE, UNCOUNTED, Comparison
from uavkernels.metrics.protocols import ANY_SIZE

_IOU_50, _IOU_75 = 0, 5


@dataclass(frozen=True)
class ClassScores:
    """None where the protocol has no such figure, or the class has no objects or detections."""

    id: int
    name: str
    objects: int
    ap: float | None
    ap50: float | None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None


@dataclass(frozen=True, kw_only=True)
class Scores:
    """From 0 to 1; None where the protocol has no such figure, or no object is of that size."""

    protocol: str
    split: str
    images: int
    cap: int | None
    ap: float
    ap50: float | None
    ap75: float | None
    ap_plain_mean: float | None = None  # Where `ap` weights the classes.
    ap_very_tiny: float | None = None
    ap_tiny: float | None = None
    ap_small: float | None = None
    ap_medium: float | None = None
    ap_large: float | None = None
    ar: dict[int, float] = field(default_factory=dict)  # By cap.
    threshold: float  # The score threshold with the best F1, at IoU 0.5 or by centres.
    precision: float | None = None
    recall: float | None = None
    f1: float
    classes: list[ClassScores]


def score(split: Split, found: Sequence[DetectionArrays], protocol: str | None = None) -> Scores:
    """By the split's own protocol, unless one is named. `found` has an entry for each image."""
    return summarise(Comparison(split, found, protocol))


def curve(outcomes: np.ndarray, objects: int) -> tuple[np.ndarray, np.ndarray]:
    """The recall at each true detection, and the best precision from there on."""
    places = np.flatnonzero(outcomes[outcomes != UNCOUNTED] == TRUE) + 1
    hits = np.arange(1, len(places) + 1)
    return hits / objects, np.maximum.accumulate((hits / places)[::-1])[::-1]


def objects_by_class(comparison: Comparison, sizes: tuple[float, float] = ANY_SIZE) -> np.ndarray:
    split = comparison.split
    return np.bincount(split.labels[comparison.counted(sizes)], minlength=len(split.classes))


def outcomes_by_class(comparison: Comparison, outcomes: np.ndarray) -> list[np.ndarray]:
    return np.split(outcomes, comparison.class_starts, axis=-1)[1:-1]


def summarise(comparison: Comparison) -> Scores:
    split, protocol = comparison.split, comparison.protocol
    objects, outcomes = objects_by_class(comparison), comparison.outcomes()
    ap, weights = _average_precisions(comparison, outcomes, objects), _weights(comparison)

    def mean_recall(cap: int) -> float:
        capped = outcomes if cap == protocol.caps[-1] else comparison.outcomes(cap)
        hits = [(own == TRUE).sum() / len(own) for own in outcomes_by_class(comparison, capped)]
        return _mean(hits / objects.clip(1), weights) or 0.0

    def mean_ap_of_size(sizes: tuple[float, float]) -> float | None:
        counts = objects_by_class(comparison, sizes)
        own = _average_precisions(comparison, comparison.outcomes(sizes=sizes), counts)
        return _mean(own.mean(1), counts > 0)

    has_ap50 = not protocol.hits_by_centre
    threshold = _best_threshold(comparison, outcomes[_IOU_50], int(objects.sum()))
    above = np.where(comparison.scores >= threshold, outcomes[_IOU_50], UNCOUNTED)
    precision, recall, f1 = _rates(above[comparison.labels >= 0], objects.sum())
    return Scores(
        protocol=protocol.name,
        split=split.name,
        images=len(split),
        cap=max(protocol.caps, default=None),
        ap=_mean(ap.mean(1), weights) or 0.0,
        ap50=(_mean(ap[:, _IOU_50], weights) or 0.0) if has_ap50 else None,
        ap75=_mean(ap[:, _IOU_75], weights) if len(protocol.thresholds) > 1 else None,
        ap_plain_mean=_mean(ap.mean(1), objects > 0) if protocol.weights_classes else None,
        **{f"ap_{name}": mean_ap_of_size(sizes) for name, sizes in protocol.sizes.items()},
        ar={cap: mean_recall(cap) for cap in protocol.caps},
        threshold=threshold,
        precision=precision,
        recall=recall,
        f1=f1 or 0.0,
        classes=[
            ClassScores(
                *category,
                int(count),
                float(own_ap.mean()) if count else None,
                float(own_ap[_IOU_50]) if count and has_ap50 else None,
                *_rates(own, count),
            )
            for category, count, own_ap, own in zip(
                split.classes, objects, ap, outcomes_by_class(comparison, above), strict=True
            )
        ],
    )


def _average_precisions(
    comparison: Comparison, outcomes: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """(classes, thresholds)"""
    ap, by_class = np.zeros((len(objects), len(outcomes))), outcomes_by_class(comparison, outcomes)
    for label in np.flatnonzero(objects):
        curves = (curve(row, objects[label]) for row in by_class[label])
        ap[label] = [comparison.protocol.average(*pair) for pair in curves]
    return ap


def _weights(comparison: Comparison) -> np.ndarray:
    """Return each class's weight in the mean."""
    if not comparison.protocol.weights_classes:
        return objects_by_class(comparison) > 0
    classes, counted = len(comparison.split.classes), comparison.counted()
    held = np.unique((comparison.object_images * classes + comparison.split.labels)[counted])
    return np.bincount(held % classes, minlength=classes)


def _mean(by_class: np.ndarray, weights: np.ndarray) -> float | None:
    return float(np.average(by_class, weights=weights)) if weights.any() else None


def _rates(outcomes: np.ndarray, objects: int) -> tuple[float | None, float | None, float | None]:
    """Precision, recall and F1."""
    true, false = (int((outcomes == outcome).sum()) for outcome in (TRUE, FALSE))
    return (
        true / (true + false) if true + false else None,
        true / int(objects) if objects else None,
        2 * true / (int(objects) + true + false) if objects else None,
    )


def _best_threshold(comparison: Comparison, outcomes: np.ndarray, objects: int) -> float:
    counted = np.flatnonzero((outcomes != UNCOUNTED) & (comparison.labels >= 0))
    counted = counted[np.argsort(-comparison.scores[counted])]
    hits = np.cumsum(outcomes[counted] == TRUE)
    if not hits.any():
        return 0.5
    scores = comparison.scores[counted]
    following = np.append(scores[1:], min(0, scores[-1]))
    can_cut = np.append(scores[1:] < scores[:-1], True)
    best = (can_cut * hits / (objects + 1 + np.arange(len(hits)))).argmax()
    # Halfway to the next score, so that a clean gap leaves room on both sides.
    return float(scores[best] + following[best]) / 2
