"""Scores a detector, or a file of detections, on a labelled split."""

import json
import os
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.progress import Progress

from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.data.division import DIVISION_FILE, HELD_OUT, Division
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import write_atomically
from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.plots import save_plots
from uavkernels.metrics.protocols import protocol_named
from uavkernels.metrics.result_files import read_detections
from uavkernels.metrics.scores import Scores, summarise
from uavkernels.metrics.submissions import SUBMISSIONS, write_coco_results
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.training.ranks import ALONE, Ranks
from uavkernels.progress import progress_bars
from uavkernels.runtime.onnx_runner import is_onnx
from uavkernels.runtime.scanning import SCORE_FLOOR

SCORES_FILE, RESULTS_FILE = "scores.json", "coco-results.json"


def evaluate(
    data: str | os.PathLike[str],
    weights: str | os.PathLike[str] | Detector | None = None,
    *,
    detections: str | os.PathLike[str] | None = None,
    split: str | None = None,
    protocol: str | None = None,
    format: str | None = None,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    ranks: Ranks = ALONE,
    progress: bool = True,
) -> Scores:
    """Scores either `weights` or `detections`.

    Args:
        data: the set's folder or index file.
        weights: a weights file, a run's folder, an ONNX file, "starter", or a Detector.
        detections: a COCO result list, or the folder of a VisDrone or DOTA submission.
        split: by default the index file's, else val, else test, else the only one.
        protocol: coco, visdrone, aitod or dota; by default the data set's own.
        format: the labels' format, where the data has several.
        out: a folder for the scores, the plots and, from weights, the detections.
        device, precision, batch_size: as for `Detector.load`, where `weights` is a file.
        ranks: the processes that share the images. All of them must call.
        progress: whether to show a progress bar.
    """
    if (weights is None) == (detections is None):
        raise InputError("give either weights or detections to score")
    if protocol is not None:
        protocol_named(protocol)
    dataset = DataSet(data, format)
    if weights is None:
        assert detections is not None
        labelled = dataset.for_scoring(split, Division.beside(Path(detections)), decode=False)
        found = read_detections(Path(detections), labelled)
        return _report(Comparison(labelled, found, protocol), out if ranks.leads else None)

    detector = weights
    if not isinstance(detector, Detector):
        own = device if is_onnx(detector) else ranks.device(device)
        detector = Detector.load(detector, own, precision=precision, batch_size=batch_size)
    division = Division(trained_on=detector.trained_on) if detector.trained_on else None
    labelled = dataset.for_scoring(split, division)
    relabelled = labelled.with_classes(detector.classes)
    with progress_bars(progress and ranks.leads) as bars:
        found = find_in_split(detector, relabelled, bars, ranks)
    comparison = Comparison(relabelled, found, protocol)
    scores = _report(comparison, out if ranks.leads else None)
    if out is not None and ranks.leads:
        write_coco_results(Path(out, RESULTS_FILE), labelled, detector.classes, found)
        _record_division(Path(out), division if labelled.name == HELD_OUT else None)
        # The protocol alone may have been borrowed, for classes that its benchmark does not know.
        if scores.protocol == labelled.protocol and scores.protocol in SUBMISSIONS:
            _write_submission(Path(out), relabelled, found)
    return scores


def _record_division(out: Path, division: Division | None) -> None:
    """So that the detections there are scored on the same images. A run's own file stays."""
    earlier = Division.beside(out / RESULTS_FILE)
    if earlier is None or earlier.seed is None:
        (out / DIVISION_FILE).unlink(missing_ok=True)
        if division is not None:
            division.save(out)


def _write_submission(out: Path, split: Split, found: list[DetectionArrays]) -> None:
    images = list(map(Path, split.paths))
    try:
        submission = SUBMISSIONS[split.protocol](out, split.classes, images)
    except InputError as error:
        warnings.warn(f"no submission was written: {error}", DataWarning, stacklevel=3)
        return
    submission.start()
    for pair in zip(images, found, strict=True):
        submission.add(*pair)


def _report(comparison: Comparison, out: str | os.PathLike[str] | None) -> Scores:
    scores = summarise(comparison)
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(out, SCORES_FILE), json.dumps(asdict(scores), indent=1).encode())
        save_plots(comparison, scores, Path(out))
    return scores


def find_in_split(
    detector: Detector, split: Split, bars: Progress, ranks: Ranks = ALONE
) -> list[DetectionArrays]:
    """The detections in each image. One rank finds them, and all ranks get them."""

    def find(share: Sequence[int]) -> list[DetectionArrays]:
        task = bars.add_task(f"scoring {split.name}", total=len(share), note="")
        found = []
        for detections in detector.find(map(split.read_image, share), SCORE_FLOOR):
            found.append(detections)
            bars.advance(task)
        bars.remove_task(task)
        return found

    return ranks.share(find, range(len(split)))


def estimate_scoring_seconds(detector: Detector, split: Split) -> float:
    """From a few of its images."""
    sample = range(0, len(split), max(1, len(split) // 8))
    start = time.monotonic()
    deque(detector.find(map(split.read_image, sample), SCORE_FLOOR), maxlen=0)
    return 1 + (time.monotonic() - start) * len(split) / len(sample)
