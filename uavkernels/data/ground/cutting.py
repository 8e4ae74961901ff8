"""Cuts an area of some rasters into images, for training or for scoring."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uavkernels.data.boxes import area, centre, long_side
from uavkernels.data.dataset import Marks, Split
from uavkernels.data.frames import Frame, Window
from uavkernels.data.ground.cells import Area, reach_into
from uavkernels.data.ground.patch import Patch
from uavkernels.data.ground.scene import Scene

# In pixels at the model's resolution.
LONGEST_SIDE = 1536
LEAST_CONTEXT, MOST_CONTEXT = 64, 512  # Around a scored window, so that no object there is cut.
LEAST_SHOWN = 0.5  # Of a training object. With less, it is greyed out.


class _Cut(NamedTuple):
    """One image, with boxes in its raster's own pixels."""

    raster: int
    patch: Patch
    boxes: np.ndarray
    labels: np.ndarray
    regions: np.ndarray


def objects_of(whole: Split, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a raster's boxes (N, 4), clipped to it, and their labels."""
    boxes, labels = whole.objects(index)
    return boxes.clip(0, np.tile(whole.sizes[index], 2)), labels


def cut_for_training(
    whole: Split,
    scenes: Sequence[Scene],
    areas: Sequence[Area],
    hidden: Sequence[Area],
    resolution: float,
    longest: int = LONGEST_SIDE,
) -> Split:
    """Return images that show each piece of ground once.

    Args:
        whole: The split whose images are whole rasters.
        scenes: One for each raster.
        areas: Each raster's ground that counts as trained on.
        hidden: Each raster's ground that must not show even so.
        resolution: The images' metres per pixel.
        longest: Their longest side, in pixels.
    """
    cuts = []
    for index, scene in enumerate(scenes):
        resampled, shown = scene.raster.at_resolution(resolution), areas[index] - hidden[index]
        unused = scene.labelled - areas[index]
        boxes, labels = objects_of(whole, index)
        for window in _windows(scene, resampled, areas[index], longest):
            # The whole window is recorded, less what is held out, as that takes few rectangles.
            held = unused.within(window)
            record = scene.record(replace(held, flags=~held.flags))
            own = shown.within(window)
            patch = _patch(whole, index, resampled, window, own, record, context=0)
            near = reach_into(boxes, window)
            parts, shares = own.parts_of(boxes[near])
            kept = shares >= LEAST_SHOWN
            regions = np.vstack([parts[~kept & (shares > 0)], _regions(whole, index, window)])
            cuts.append(_Cut(index, patch, parts[kept], labels[near][kept], regions))
    return replace(_as_split(whole, cuts, is_dont_care=False), resolution=resolution)


def cut_for_scoring(
    whole: Split, scenes: Sequence[Scene], areas: Sequence[Area], resolution: float | None
) -> Split:
    """Return images with a margin around their ground. An object is in the one with its centre.

    Args:
        whole: The split whose images are whole rasters.
        scenes: One for each raster.
        areas: Each raster's ground that is scored.
        resolution: The images' metres per pixel, or None for each raster's own.
    """
    cuts = []
    for index, scene in enumerate(scenes):
        resampled = scene.raster.at_resolution(resolution)
        boxes, labels = objects_of(whole, index)
        largest = long_side(boxes).max(initial=0) * resampled.size[0] / scene.raster.size[0]
        context = math.ceil(min(max(largest, LEAST_CONTEXT), MOST_CONTEXT))
        for window in _windows(scene, resampled, areas[index], LONGEST_SIDE):
            own = areas[index].within(window)
            patch = _patch(whole, index, resampled, window, own, scene.record(own), context)
            seen = patch.to_raster(np.array([0, 0, *patch.size]))
            near = reach_into(boxes, seen)
            kept = own.covers(*centre(boxes[near]).T)
            regions = np.vstack([boxes[near][~kept], _regions(whole, index, seen)])
            cuts.append(_Cut(index, patch, boxes[near][kept], labels[near][kept], regions))
    return replace(_as_split(whole, cuts, is_dont_care=True), resolution=resolution)


def _windows(scene: Scene, resampled: Frame, ground: Area, longest: int) -> Iterator[Window]:
    return ground.windows(longest / max(np.divide(resampled.size, scene.raster.size)))


def _patch(
    whole: Split, index: int, resampled: Frame, window: Window, own: Area, record: str, context: int
) -> Patch:
    width, height = whole.sizes[index].tolist()
    corners = np.reshape(window, (2, 2)) * resampled.size / (width, height)
    left, top = (np.floor(corners[0]) - context).clip(0).astype(int).tolist()
    right, bottom = np.minimum(np.ceil(corners[1]) + context, resampled.size).astype(int).tolist()
    name, image = str(whole.ids[index]), (left, top, right, bottom)
    return Patch(name, (width, height), resampled, image, own, context == 0, record)


def _regions(whole: Split, index: int, window: Window | np.ndarray) -> np.ndarray:
    regions = whole.regions_of(index)
    return regions[reach_into(regions, window)]


def _as_split(whole: Split, cuts: Sequence[_Cut], is_dont_care: bool) -> Split:
    empty = whole.subset(np.zeros(0, int), whole.name)
    if not cuts:
        return empty
    boxes = np.concatenate([cut.patch.from_raster(cut.boxes) for cut in cuts])
    regions = np.concatenate([cut.patch.from_raster(cut.regions) for cut in cuts])
    region_images = np.repeat(np.arange(len(cuts)), [len(cut.regions) for cut in cuts])
    origins = [cut.patch.area.origin for cut in cuts]
    return replace(
        empty,
        paths=whole.paths[[cut.raster for cut in cuts]],
        ids=np.array(
            [f"{cut.patch.raster_id}-{x}-{y}" for cut, (x, y) in zip(cuts, origins, strict=True)]
        ),
        numeric_ids=np.zeros(len(cuts), bool),
        sizes=np.array([cut.patch.size for cut in cuts]),
        starts=np.cumsum([0, *(len(cut.boxes) for cut in cuts)]),
        boxes=boxes,
        labels=np.concatenate([cut.labels for cut in cuts]),
        areas=area(boxes),
        crowd=np.zeros(len(boxes), bool),
        difficult=np.zeros(len(boxes), bool),
        stated_rows=np.arange(len(boxes)),
        regions=Marks(region_images, regions, np.full(len(regions), is_dont_care)),
        patches={image: cut.patch for image, cut in enumerate(cuts)},
    )
