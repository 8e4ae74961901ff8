"""Scores a detector on a labelled split."""

import os
from pathlib import Path

from rich.progress import Progress

from uavkernels.data.coco import read_splits
from uavkernels.data.dataset import Split
from uavkernels.metrics.coco import Scores, score_coco
from uavkernels.models.detector import SCORE_FLOOR, Detector
from uavkernels.progress import progress_bars


def evaluate(
    data: str | os.PathLike[str],
    weights: str | os.PathLike[str] | Detector,
    *,
    split: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Scores:
    """COCO scores on a split: by default the annotation file that `data` names, else val."""
    detector = weights if isinstance(weights, Detector) else Detector.load(weights, device)
    (labelled,) = read_splits(Path(data), split)
    with progress_bars(progress) as bars:
        return score_split(detector, labelled.with_classes(detector.classes), bars)


def score_split(detector: Detector, split: Split, bars: Progress) -> Scores:
    """The split's classes must be the detector's."""
    task = bars.add_task(f"scoring {split.name}", total=len(split), note="")
    found = []
    for index in range(len(split)):
        found.append(detector.find(split.read_image(index), SCORE_FLOOR))
        bars.advance(task)
    scores = score_coco(split, found)
    bars.remove_task(task)
    return scores
