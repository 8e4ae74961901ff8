"""Tracks through videos or a live source, and adds the results to a folder."""

from collections.abc import Sequence
from pathlib import Path

from uavkernels.data.clips import Clip
from uavkernels.runtime.detector import Detector
from uavkernels.runtime.output import (
    MakeWriter,
    Output,
    Report,
    each_file_once,
    opened_index,
    with_ends,
)
from uavkernels.runtime.tracking.tracker import SWEEP, Tracker
from uavkernels.runtime.writers.base import Destination


def track_to_folder(
    detector: Detector,
    clips: Sequence[Clip],
    out: Path,
    formats: Sequence[MakeWriter],
    report: Report,
    *,
    threshold: float | None = None,
    sweep: float = SWEEP,
    classes: Sequence[str] | None = None,
) -> None:
    """Track through each clip, and write its results beside those that the folder holds.

    Args:
        detector: What finds the objects.
        clips: Videos, folders of images, or a live source.
        out: The folder, which is locked meanwhile.
        formats: What makes each writer.
        report: Gets each frame's result once it is written, and each error that costs only one
            clip. Any other error is raised.
        threshold: As for `Tracker`.
        sweep: As for `Tracker`.
        classes: As for `Tracker`.
    """

    def new_tracker() -> Tracker:
        return Tracker(detector, threshold, sweep=sweep, classes=classes)

    new_tracker()  # It refuses bad options before the folder is touched.
    by_path: dict[Path, Clip] = {}
    for clip in clips:
        assert clip.path is not None
        by_path.setdefault(clip.path, clip)
    paths = each_file_once(by_path)
    with opened_index(out) as index:
        for path in paths:
            clip = by_path[path]
            if clip.address is None:
                index.add(path, clip.name)
            else:
                index.add_live(path, clip.address)
        wanted = detector.class_indices(classes)
        output = Output(Destination(out, index, paths, detector.classes, wanted), formats, report)
        results = with_ends(paths, lambda path: new_tracker().follow(by_path[path]))
        output.write_all(results, threshold=0)
