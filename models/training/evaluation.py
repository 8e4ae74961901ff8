"""Scores a detector, or a file of detections, on a labelled split."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rich.progress import Progress

from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.data.division import DIVISION_FILE, HELD_OUT, Division
from uavkernels.data.frames import Frame, ImageFrame, UnreadFrame
from uavkernels.data.ground.detections import to_rasters, whole_rasters
from uavkernels.data.own_files import DETECTIONS_FILE
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import write_atomically
from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.error_pictures import save_worst_pictures
from uavkernels.metrics.protocols import protocol_named
from uavkernels.metrics.result_files import read_detections
from uavkernels.metrics.scores import Scores, summarise
from uavkernels.metrics.submissions import SUBMISSIONS, write_coco_results
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.training.ranks import ALONE, Ranks
from uavkernels.progress import progress_bars
from uavkernels.runtime.onnx_runner import is_onnx
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.timing import median_seconds

SCORES_FILE, RESULTS_FILE = "scores.json", "coco-results.json"
TIMED_IMAGES = 4
VALIDATION_OVERHEAD = 1  # Seconds, to fuse the model, match the boxes and save.


def evaluate(
    data: str | os.PathLike[str],
    weights: str | os.PathLike[str] | Detector | None = None,
    *,
    detections: str | os.PathLike[str] | None = None,
    split: str | None = None,
    protocol: str | None = None,
    format: str | None = None,
    class_map: Mapping[str, str] | None = None,
    out: str | os.PathLike[str] | None = None,
    errors: int = 0,
    device: str | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    scale: float | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    ranks: Ranks = ALONE,
    progress: bool = True,
) -> Scores:
    """Score either a detector or its saved detections on one split of a data set.

    Args:
        data: The set's folder or index file.
        weights: A weights file, a run's folder, an ONNX file, a bundled name, or a Detector.
        detections: The detections.jsonl that `predict` wrote, a COCO result list, or the folder
            of a VisDrone or DOTA submission.
        split: The split's name. By default it is the index file's, else val, else test, else the
            only one.
        protocol: "coco", "visdrone", "aitod", "dota", "raster" or "centres". By default it is the
            data set's.
        format: The labels' format, where the data has several.
        class_map: The model's name for each class that the labels call otherwise, as in
            `{"UAV": "drone"}`.
        out: A folder for the scores, the plots and, from weights, the detections.
        errors: How many of the pictures with the most errors to draw, into `out`.
        device: As for `Detector.load`, where `weights` is a file.
        precision: As for `Detector.load`, where `weights` is a file.
        batch_size: As for `Detector.load`, where `weights` is a file.
        scale: As for `Detector.load`. It needs `weights` to be a file.
        tile: As for `Detector.load`. It needs `weights` to be a file.
        bands: The bands of labelled rasters, from 1. By default they are the model's own.
        ranks: The processes that share the images. All of them must call.
        progress: Whether to show a progress bar.

    Returns:
        The protocol's figures, overall and for each class.
    """
    if (weights is None) == (detections is None):
        raise InputError("give either weights or detections to score")
    if errors < 0 or (errors and out is None):
        raise InputError(f"errors is {errors}; it must be 0, or a count with a folder as out")
    if (scale, tile) != (None, None) and (weights is None or isinstance(weights, Detector)):
        raise InputError("scale and tile need a file of weights, which they are loaded with")
    if protocol is not None:
        protocol_named(protocol)
    folder = None if out is None else Path(out)

    def report(labelled: Split, found: list[DetectionArrays]) -> Scores:
        return _report(Comparison(labelled, found, protocol), folder, errors)

    if weights is None:
        assert detections is not None
        path = Path(detections)
        division = Division.beside(path / DETECTIONS_FILE) if path.is_dir() else None
        with ranks.one_voice():
            dataset = DataSet(data, format, ranks.share, bands)
            labelled = dataset.for_scoring(split, division or Division.beside(path), decode=False)
        renamed, _ = labelled.renamed(class_map or {})
        return ranks.from_leader(
            lambda: report(renamed, read_detections(path, labelled, class_map))
        )

    detector = weights
    if not isinstance(detector, Detector):
        own = device if is_onnx(detector) else ranks.device(device)
        detector = Detector.load(
            detector, own, precision=precision, batch_size=batch_size, scale=scale, tile=tile
        )
    division = Division(trained_on=detector.trained_on) if detector.trained_on else None
    with ranks.one_voice():
        bands, resolution = bands or detector.inference.bands, detector.inference.ground_resolution
        dataset = DataSet(data, format, ranks.share, bands, resolution)
        labelled = dataset.for_scoring(split, division)
    labelled, _ = labelled.renamed(class_map or {})
    relabelled = labelled.with_classes(detector.classes)
    with progress_bars(progress and ranks.leads) as bars:
        found = find_in_split(detector, relabelled, bars, ranks)
    scores = ranks.from_leader(lambda: report(relabelled, found))
    if folder is not None and ranks.leads:
        _write_results(folder / RESULTS_FILE, labelled, detector, found)
        _record_division(folder, division if labelled.name == HELD_OUT else None)
        # The protocol alone may have been borrowed, for classes that its benchmark does not know.
        if scores.protocol == labelled.protocol and scores.protocol in SUBMISSIONS:
            _write_submission(folder, relabelled, found)
    return scores


def _write_results(
    file: Path, split: Split, detector: Detector, found: list[DetectionArrays]
) -> None:
    if split.patches:
        split, found = whole_rasters(split), to_rasters(split, found)
    write_coco_results(file, split, detector.classes, found)


def _record_division(out: Path, division: Division | None) -> None:
    """Save which images were left out, for scoring the detections again. A run's own file stays."""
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


def _report(comparison: Comparison, out: Path | None, errors: int) -> Scores:
    scores, capped = summarise(comparison), comparison.capped_images()
    if len(capped):
        warnings.warn(
            f"the {scores.protocol} protocol's cap of {scores.cap} cut detections from "
            f"{len(capped)} crowded images, which lowers the scores; the first is "
            f"{comparison.split.paths[capped[0]]}",
            DataWarning,
            stacklevel=2,
        )
    if out is not None:
        from uavkernels.metrics.plots import save_plots  # Here, as matplotlib is slow to import.

        out.mkdir(parents=True, exist_ok=True)
        write_atomically(out / SCORES_FILE, json.dumps(asdict(scores), indent=1).encode())
        save_plots(comparison, scores, out)
        if errors:
            save_worst_pictures(comparison, scores.threshold, errors, out)
    return scores


def find_in_split(
    detector: Detector, split: Split, bars: Progress, ranks: Ranks = ALONE
) -> list[DetectionArrays]:
    """Return the detections in each image. One rank finds them, and all ranks get them."""

    def find(share: Sequence[int]) -> list[DetectionArrays]:
        task = bars.add_task(f"scoring {split.name}", total=len(share), note="")
        found = []
        for detections in detector.find(_frames(split, share), SCORE_FLOOR):
            found.append(detections)
            bars.advance(task)
        bars.remove_task(task)
        return found

    return ranks.share(find, range(len(split)))


def _frames(split: Split, indices: Sequence[int]) -> Iterator[UnreadFrame]:
    """Yield images with their paths, by which a warning can name them."""

    def read(index: int) -> Frame:
        return ImageFrame(split.read_image(index), path=Path(split.paths[index]))

    for index in indices:
        yield UnreadFrame(partial(read, index), partial(math.prod, split.sizes[index].tolist()))


def estimate_scoring_seconds(detector: Detector, split: Split) -> float:
    """Return about how long a validation takes, from a few images once the kernels are warm."""
    sample = range(0, len(split), math.ceil(len(split) / TIMED_IMAGES))
    seconds = median_seconds(
        lambda: list(detector.find(_frames(split, sample), SCORE_FLOOR)), rounds=3
    )
    return VALIDATION_OVERHEAD + seconds * len(split) / len(sample)
