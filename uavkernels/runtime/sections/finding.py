"""Finds the objects of frames in parts: an ordinary picture in one, and a raster by sections."""

import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from uavkernels.data.ahead import read_ahead
from uavkernels.data.dataset import NO_DETECTIONS, DetectionArrays
from uavkernels.data.frames import ArrayFrame, Frame, UnreadFrame, Window
from uavkernels.data.overview import blank_overview, paint
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.feeding import Prepared, prepare_frames
from uavkernels.runtime.runner import Runner
from uavkernels.runtime.scanning import Scan, reads_ahead, run_scans
from uavkernels.runtime.sections.layout import Place, lay_out
from uavkernels.runtime.sections.parts import by_falling_score
from uavkernels.runtime.sections.reading import read_sections
from uavkernels.runtime.sections.resolution import Resolution
from uavkernels.runtime.sections.seams import Seams

Other = TypeVar("Other")


class Found(NamedTuple):
    """Holds some of a frame's detections.

    Attributes:
        frame: The whole frame.
        arrays: Boxes in its pixels, by falling score. No other part has their objects.
        done: The share of the frame that has been scanned, which is 1 in its last part.
    """

    frame: Frame
    arrays: DetectionArrays
    done: float


class _Step(NamedTuple):
    """Holds a scan that is to be run, if any, and for a section what puts its boxes in place."""

    frame: Frame
    scan: Scan | None
    done: float = 1
    section: tuple[Place, Seams] | None = None


def find_in_parts(
    items: Iterable[Frame | UnreadFrame | Other],
    runner: Runner,
    settings: InferenceSettings,
    threshold: float,
    batch_size: int | None,
) -> Iterator[Found | Other | InputError]:
    """Scan frames, which may have other items between them.

    Yields:
        Each frame's parts, and each other item in its place. If a file turns out to be damaged,
        the error takes the place of its remaining frames and parts.
    """
    waiting: deque[_Step | Other | Exception] = deque()
    resolution = Resolution(settings)

    def scans() -> Generator[Scan, None, None]:
        for item in prepare_frames(items, settings, reads_ahead(runner, batch_size)):
            if not isinstance(item, Prepared):
                waiting.append(item)
                continue
            try:
                for step in _steps(item, resolution, settings):
                    waiting.append(step)
                    if step.scan is not None:
                        yield step.scan
            except InputError as error:
                waiting.append(error)

    def without_scans() -> Iterator[Found | Other | InputError]:
        while waiting and not (isinstance(waiting[0], _Step) and waiting[0].scan):
            item = waiting.popleft()
            if isinstance(item, Exception) and not isinstance(item, InputError):
                raise item
            yield _finish(item, NO_DETECTIONS) if isinstance(item, _Step) else item

    # An error's traceback would keep the scans alive, and their threads with them.
    with closing(scans()) as coming:
        for (found,) in run_scans(coming, runner, threshold, batch_size):
            yield from without_scans()
            step = waiting.popleft()
            assert isinstance(step, _Step)
            yield _finish(step, found)
            del step  # It holds the section's pixels.
    yield from without_scans()


def _steps(item: Prepared, resolution: Resolution, settings: InferenceSettings) -> Iterator[_Step]:
    frame = item.frame
    scene = resolution.scene_of(frame)
    if scene is None:
        yield _Step(frame, item.scan or Scan(frame, settings))
        return
    frame = replace(frame, overview=blank_overview(frame))
    has_data = False
    for step in read_ahead(_section_steps(frame, scene, settings.replace(scale=1))):
        has_data |= step.scan is not None
        yield step
    if not has_data:
        message = f"{frame.path} holds no data: all its pixels are black, hidden or no-data"
        warnings.warn(message, DataWarning, stacklevel=2)


def _section_steps(frame: Frame, scene: Frame, settings: InferenceSettings) -> Iterator[_Step]:
    """Yield a step for each section of `scene`, which is the frame at the finest pass's scale."""
    assert frame.overview is not None
    rows = lay_out(scene.size, settings)
    places = [place for row in rows for place in row]
    seams = Seams(scene.size, settings.duplicate_iou is not None)
    all_pixels = read_sections(scene, [[place.view for place in row] for row in rows])
    for number, (place, pixels) in enumerate(zip(places, all_pixels, strict=True), 1):
        scan = None
        if pixels is not None:
            section = ArrayFrame(pixels, path=frame.path, fill_colours=frame.fill_colours)
            near = _moved(place.near, -place.view[0], -place.view[1])
            if not section.is_empty(near):
                scan = Scan(section, settings, near if len(places) > 1 else None)
                paint(frame.overview, scene.size, place.core, place.view, scan.pictures)
        yield _Step(frame, scan, number / len(places), (place, seams))


def _moved(window: Window, x: int, y: int) -> Window:
    left, top, right, bottom = window
    return left + x, top + y, right + x, bottom + y


def _finish(step: _Step, found: DetectionArrays) -> Found:
    if step.section is not None:
        place, seams = step.section
        found = seams.add(found._replace(boxes=found.boxes + place.view[:2] * 2), place)
        stretch = np.tile(np.divide(step.frame.size, seams.size), 2)
        found = found._replace(boxes=np.minimum(found.boxes * stretch, step.frame.size * 2))
        found = by_falling_score(found)
    return Found(step.frame, found, step.done)
