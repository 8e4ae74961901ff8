"""The COCO protocol, through pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from uavkernels.data.dataset import Found, Split

# Imported for scoring alone, so that models run where it is not installed.
if TYPE_CHECKING:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

CAP = 100  # Detections for each image and class.
_IOU_50, _IOU_75 = 0, 5


@dataclass(frozen=True)
class ClassScores:
    id: int
    name: str
    objects: int
    ap: float | None  # None for a class with no objects.
    ap50: float | None


@dataclass(frozen=True)
class Scores:
    """From 0 to 1; None where no object is of that size."""

    protocol: str
    split: str
    images: int
    cap: int
    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    threshold: float  # The score threshold with the best F1 at IoU 0.5, over all classes.
    f1: float
    classes: list[ClassScores]


def score_coco(split: Split, found: Sequence[Found]) -> Scores:
    """`found` has one entry for each of the split's images."""
    from pycocotools.cocoeval import COCOeval

    image_of = np.repeat(np.arange(len(split)), np.diff(split.starts))
    truth = _rows(image_of, split.boxes, split.labels, area=split.areas, iscrowd=split.crowd)
    boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
    image_of = np.repeat(np.arange(len(found)), [len(image.scores) for image in found])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    detections = _rows(image_of, boxes, labels, area=areas, score=scores)

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(_index(split, truth), _index(split, detections), "bbox")
        evaluator.params.maxDets = [CAP]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0]  # (IoU, recall, class, size)
    any_size = precision[..., 0]
    counts = np.bincount(split.labels[~split.crowd], minlength=len(split.classes))
    threshold, f1 = _best_f1(evaluator, int(counts.sum()))
    return Scores(
        protocol="coco",
        split=split.name,
        images=len(split),
        cap=CAP,
        ap=_mean(any_size) or 0.0,
        ap50=_mean(any_size[_IOU_50]) or 0.0,
        ap75=_mean(any_size[_IOU_75]) or 0.0,
        ap_small=_mean(precision[..., 1]),
        ap_medium=_mean(precision[..., 2]),
        ap_large=_mean(precision[..., 3]),
        threshold=threshold,
        f1=f1,
        classes=[
            ClassScores(
                *category, int(counts[k]), _mean(any_size[..., k]), _mean(any_size[_IOU_50, :, k])
            )
            for k, category in enumerate(split.classes)
        ],
    )


def _rows(
    images: np.ndarray, corners: np.ndarray, labels: np.ndarray, **extra: np.ndarray
) -> list[dict[str, Any]]:
    columns = {
        "id": np.arange(len(images)) + 1,  # pycocotools counts a match with id 0 as a miss.
        "image_id": images,
        "category_id": labels,
        "bbox": np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
        **extra,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _index(split: Split, annotations: list[dict[str, Any]]) -> "COCO":
    from pycocotools.coco import COCO

    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(len(split))],
        "categories": [{"id": label} for label in range(len(split.classes))],
        "annotations": annotations,
    }
    index.createIndex()
    return index


def _mean(precision: np.ndarray) -> float | None:
    defined = precision[precision >= 0]
    return float(defined.mean()) if defined.size else None


def _best_f1(evaluator: "COCOeval", objects: int) -> tuple[float, float]:
    any_size = evaluator.params.areaRng[0]
    scores, hits = [], []
    for image in evaluator.evalImgs:
        if image is not None and image["aRng"] == any_size:
            counted = ~image["dtIgnore"][_IOU_50].astype(bool)
            scores += np.array(image["dtScores"])[counted].tolist()
            hits += (image["dtMatches"][_IOU_50] > 0)[counted].tolist()
    if not any(hits):
        return 0.5, 0.0
    order = np.argsort(scores)[::-1]
    f1 = 2 * np.cumsum(np.array(hits)[order]) / (objects + 1 + np.arange(len(order)))
    best = int(f1.argmax())
    # Halfway to the next score, so that a clean gap leaves room on both sides.
    falling = np.append(np.array(scores)[order], 0)
    return float(falling[best : best + 2].mean()), float(f1[best])
