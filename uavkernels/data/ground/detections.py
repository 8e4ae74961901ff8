"""Moves detections between whole rasters, which files speak of, and the images cut from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uavkernels.data.boxes import centre
from uavkernels.data.dataset import DetectionArrays, Split
from uavkernels.data.ground.cells import reach_into


def whole_rasters(split: Split) -> Split:
    """Return a split with one image for each raster, and only the objects of its first patch."""
    firsts = [images[0] for images in _images_by_raster(split)]
    return replace(
        split.subset(np.array(firsts), split.name),
        ids=np.array([split.patches[image].raster_id for image in firsts]),
        sizes=np.array([split.patches[image].raster_size for image in firsts]),
        patches={},
    )


def to_patches(split: Split, found: Sequence[DetectionArrays]) -> list[DetectionArrays]:
    """Return the detections that each image shows, given those of each of `whole_rasters`."""
    by_image = []
    for images, own in zip(_images_by_raster(split), found, strict=True):
        for patch in (split.patches[image] for image in images):
            moved = own._replace(boxes=patch.from_raster(own.boxes))
            centres = centre(moved.boxes)
            by_image.append(moved.take(np.all((centres >= 0) & (centres <= patch.size), 1)))
    return by_image


def to_rasters(split: Split, found: Sequence[DetectionArrays]) -> list[DetectionArrays]:
    """Return the detections of each of `whole_rasters`, given each image's.

    What an image shows in its margin is left to the neighbour that scores that ground, if any.
    """
    by_raster = []
    for images in _images_by_raster(split):
        parts = []
        for image in images:
            patch = split.patches[image]
            moved = found[image]._replace(boxes=patch.to_raster(found[image].boxes))
            is_own = np.ones(len(moved.boxes), bool)
            for other in (split.patches[index] for index in images if index != image):
                if reach_into(np.array([patch.window]), other.window)[0]:
                    is_own &= ~other.area.covers(*centre(moved.boxes).T)
            parts.append(moved.take(is_own))
        by_raster.append(DetectionArrays(*map(np.concatenate, zip(*parts, strict=True))))
    return by_raster


def _images_by_raster(split: Split) -> list[list[int]]:
    """The images of one raster follow each other."""
    images: dict[str, list[int]] = {}
    for image, path in enumerate(split.paths):
        images.setdefault(path, []).append(image)
    return list(images.values())
