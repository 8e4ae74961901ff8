"""Runs the network on chosen windows of a frame, and merges what it finds in them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import NO_DETECTIONS, DetectionArrays
from uavkernels.data.duplicates import suppress_duplicates
from uavkernels.data.frames import Frame, ImageFrame, Window
from uavkernels.runtime.merging import SAME_OBJECT_IOU, add_coarse_pass
from uavkernels.runtime.passes import SEAM_MARGIN, STEP, Size
from uavkernels.runtime.runner import Runner
from uavkernels.runtime.scanning import PIXELS_PER_BATCH, batch_length, pixels_of
from uavkernels.runtime.tiles import Tile, select_detections


class View(NamedTuple):
    """Describes one input of the network.

    Attributes:
        window: The part of the frame that it shows, in the frame's pixels.
        size: The input's height and width. What the window does not fill is grey.
        shrink: How many of the frame's pixels, each way, become one of the input's.
    """

    window: Window
    size: Size
    shrink: float


def count_pixels(views: Sequence[View]) -> int:
    """Return how many pixels these views hand the network."""
    return sum(math.prod(view.size) for view in views)


def look(
    frame: Frame,
    views: Sequence[View],
    runner: Runner,
    lowest_score: float,
    batch_size: int | None,
) -> DetectionArrays:
    """Find the objects in some views of a frame.

    Args:
        frame: Only the views' windows of it are read.
        views: They may overlap.
        runner: What runs the network.
        lowest_score: The lowest score kept.
        batch_size: The most inputs in a batch. The default suits the device.

    Returns:
        One box for each object, in the frame's pixels and by falling score.
    """
    settings = runner.card.inference
    by_shrink: dict[float, dict[View, DetectionArrays]] = {}
    batches = list(_batches(views, batch_size, runner.gpu_pixels or PIXELS_PER_BATCH))
    inputs = [
        pixels_of([Tile(*_scaled(frame, view), view.size, settings) for view in batch])
        for batch in batches
    ]
    for batch, outputs in zip(batches, runner.run_all(inputs) if inputs else [], strict=True):
        selected = select_detections(outputs, batch[0].size, lowest_score)
        for view, found in zip(batch, selected, strict=True):
            by_shrink.setdefault(view.shrink, {})[view] = found

    # Views overlap, so even a model that proposes no duplicates may give an object two boxes.
    finer, overlap = 1 / settings.scale, settings.duplicate_iou or SAME_OBJECT_IOU
    found = suppress_duplicates(_gather(frame, by_shrink.pop(finer, {})), overlap)
    for shrink in sorted(by_shrink):
        assert settings.object_side is not None
        coarse = suppress_duplicates(_gather(frame, by_shrink[shrink]), overlap)
        reach = settings.object_side * max(finer, shrink / STEP)
        found, finer = suppress_duplicates(add_coarse_pass(found, coarse, reach), overlap), shrink
    return found.take(np.argsort(-found.scores, kind="stable"))


def _batches(views: Sequence[View], batch_size: int | None, pixels: int) -> Iterator[list[View]]:
    for size in dict.fromkeys(view.size for view in views):
        alike = [view for view in views if view.size == size]
        most = batch_length(size, batch_size, pixels)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _scaled(frame: Frame, view: View) -> tuple[Frame, Window]:
    """Return a frame at the view's scale, and the view's window in it."""
    if view.shrink == 1:
        return frame, view.window
    part = ImageFrame(frame.read(view.window))
    if view.shrink.is_integer():
        scaled = part.reduced(int(view.shrink))
    else:
        width, height = (max(1, round(side / view.shrink)) for side in part.size)
        scaled = part.resized((width, height))
    return scaled, (0, 0, min(scaled.size[0], view.size[1]), min(scaled.size[1], view.size[0]))


def _gather(frame: Frame, by_view: dict[View, DetectionArrays]) -> DetectionArrays:
    """Put the boxes from views of one scale on the frame, less cut ones that another view shows."""
    if not by_view:
        return NO_DETECTIONS
    shrink, windows = next(iter(by_view)).shrink, np.array([view.window for view in by_view])
    found = DetectionArrays(*map(np.concatenate, zip(*by_view.values(), strict=True)))
    own = np.repeat(np.arange(len(windows)), [len(each.scores) for each in by_view.values()])
    corners, ends = windows[own][:, [0, 1, 0, 1]], windows[own][:, [2, 3, 2, 3]]
    boxes = np.minimum(found.boxes * shrink + corners, ends)

    # How far each box lies inside each window. The frame's own edges cut nothing off.
    insets = (boxes[:, None] - windows) * (1, 1, -1, -1)
    depths = np.where(windows == (0, 0, *frame.size), np.inf, insets).min(-1)
    margin = SEAM_MARGIN * shrink
    is_cut = depths[np.arange(len(own)), own] < margin
    is_needless = is_cut & (depths > 2 * margin).any(1)
    keep = ~is_needless & (boxes[:, 2:] > boxes[:, :2]).all(1)
    return found._replace(boxes=boxes).take(keep)
