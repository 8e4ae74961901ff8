"""Predicts for files, and adds the results to a folder in the chosen formats."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from uavkernels.data.frames import Frame
from uavkernels.data.sources import Sources, read_file
from uavkernels.errors import InputError
from uavkernels.runtime.detector import Detector
from uavkernels.runtime.output import End, MakeWriter, Output, Report, opened_index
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
    """
    threshold = detector.checked_threshold(threshold)
    wanted = detector.class_indices(classes)
    by_file: dict[str, Path] = {}  # Through links, one file may be listed twice.
    for source in sources.paths:
        by_file.setdefault(os.path.realpath(source), source)
    paths = list(by_file.values())
    with opened_index(out) as index:
        for source in paths:
            index.add(source, source.relative_to(sources.root))
        output = Output(Destination(out, index, paths, detector.classes, wanted), formats, report)
        lowest = min(threshold, SCORE_FLOOR) if output.takes_weak_detections else threshold
        output.write_all(detector.predict_frames(_frames_and_ends(paths), lowest), threshold)


def _frames_and_ends(sources: Iterable[Path]) -> Iterator[Frame | End]:
    for source in sources:
        try:
            yield from read_file(source)
        except InputError as error:
            yield End(source, error)
        else:
            yield End(source, None)
