"""Scores a detector on a labelled split."""

import os
import time
from collections import deque
from pathlib import Path

from rich.progress import Progress

from uavkernels.data.coco import read_split
from uavkernels.data.dataset import Split
from uavkernels.metrics.coco import Scores, score_coco
from uavkernels.models.detector import Detector
from uavkernels.models.inference import SCORE_FLOOR
from uavkernels.progress import progress_bars


def evaluate(
    data: str | os.PathLike[str],
    weights: str | os.PathLike[str] | Detector,
    *,
    split: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    progress: bool = True,
) -> Scores:
    """COCO scores on a split: by default the annotation file that `data` names, else val."""
    detector = (
        weights
        if isinstance(weights, Detector)
        else Detector.load(weights, device, precision=precision)
    )
    labelled = read_split(Path(data), split)
    with progress_bars(progress) as bars:
        return score_split(detector, labelled.with_classes(detector.classes), bars)


def score_split(detector: Detector, split: Split, bars: Progress) -> Scores:
    """The split's classes must be the detector's."""
    task = bars.add_task(f"scoring {split.name}", total=len(split), note="")
    found = []
    for detections in detector.find(split.images(), SCORE_FLOOR):
        found.append(detections)
        bars.advance(task)
    scores = score_coco(split, found)
    bars.remove_task(task)
    return scores


def estimate_scoring_seconds(detector: Detector, split: Split) -> float:
    """From a few of its images."""
    sample = range(0, len(split), max(1, len(split) // 8))
    start = time.monotonic()
    deque(detector.find(map(split.read_image, sample), SCORE_FLOOR), maxlen=0)
    return 1 + (time.monotonic() - start) * len(split) / len(sample)
