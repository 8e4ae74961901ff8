"""Tracks through videos or a live source, and adds the results to a folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from uavkernels.data.clips import Clip
from uavkernels.data.frames import Frame
from uavkernels.errors import InputError
from uavkernels.runtime.detector import Detector
from uavkernels.runtime.output import End, MakeWriter, Output, Report, opened_index
from uavkernels.runtime.results import Result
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
    files = set()  # Through links, one file may be listed twice.
    with opened_index(out) as index:
        for clip in clips:
            assert clip.path is not None
            if clip.address is not None:
                index.add_live(clip.path, clip.address)
            elif os.path.realpath(clip.path) in files:
                continue
            else:
                files.add(index.add(clip.path, clip.name).file)
            by_path[clip.path] = clip
        wanted = detector.class_indices(classes)
        destination = Destination(out, index, list(by_path), detector.classes, wanted)
        Output(destination, formats, report).write_all(_results(by_path, new_tracker), threshold=0)


def _results(
    clips: dict[Path, Clip], new_tracker: Callable[[], Tracker]
) -> Iterator[tuple[Frame, Result] | End]:
    for path, clip in clips.items():
        try:
            yield from new_tracker().follow(clip)
        except InputError as error:
            yield End(path, error)
        else:
            yield End(path, None)
