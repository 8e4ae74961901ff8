"""Predicts for files, and adds the results to a folder in the chosen formats."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from uavkernels.data.sources import Sources
from uavkernels.errors import InputError
from uavkernels.runtime.detector import Detector
from uavkernels.runtime.output import (
    MakeWriter,
    Output,
    Report,
    each_file_once,
    opened_index,
    with_ends,
)
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.runtime.writers.base import Destination


def choose_writers(
    table: Mapping[str, MakeWriter], names: Iterable[str], option: str
) -> list[MakeWriter]:
    """Return the named rows of a table of writers, each once. An error names the `option`."""
    chosen = dict.fromkeys(names)
    for name in chosen:
        if name not in table:
            raise InputError(f"{option} must be one of {', '.join(table)}, not {name!r}")
    return [table[name] for name in chosen]


def predict_to_folder(
    detector: Detector,
    sources: Sources,
    out: Path,
    formats: Sequence[MakeWriter],
    report: Report,
    *,
    threshold: float | None = None,
    classes: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    progress: Callable[[float], None] | None = None,
) -> None:
    """Predict for each source, and write its results beside those that the folder holds.

    Args:
        detector: What finds the objects.
        sources: The files. Their pictures keep their places relative to the root.
        out: The folder, which is locked meanwhile.
        formats: What makes each writer.
        report: Gets each frame's result once it is written, and each error that costs only one
            source. Any other error is raised.
        threshold: The lowest score kept. By default it is the model's own.
        classes: The names of the classes to keep. By default all are kept.
        bands: As for `Detector.predict`.
        progress: Gets the share of a frame that is done, after each part of its result.
    """
    threshold = detector.checked_threshold(threshold)
    wanted = detector.class_indices(classes)
    read = detector.file_reader(bands)
    paths = each_file_once(sources.paths)
    with opened_index(out) as index:
        for source in paths:
            index.add(source, source.relative_to(sources.root))
        destination = Destination(out, index, paths, detector.classes, wanted)
        output = Output(destination, formats, report, progress)
        lowest = min(threshold, SCORE_FLOOR) if output.takes_weak_detections else threshold
        with closing(detector.predict_frames(with_ends(paths, read), lowest)) as results:
            output.write_all(results, threshold)
