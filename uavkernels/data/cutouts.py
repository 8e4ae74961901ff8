"""Separates a labelled object from a plain background, such as sky, by its contrast."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from uavkernels.data.boxes import area, long_side, widened
from uavkernels.data.dataset import Split
from uavkernels.data.sharing import Share, alone

LEAST_CONTRAST = 10  # In grey levels.
CONTRAST_OVER_NOISE = 5
EDGE_SHARE = 0.12  # Of an object's highest contrast: fainter pixels are not part of it.
OPAQUE_SHARE = 0.45  # From this share of that contrast on, nothing shines through a pixel.
LONGEST_SIDE = 512  # Larger objects are measured on a reduced copy.
LEAST_SIDE = 6  # Of a tightened box. Blur makes the edges of a smaller one a matter of chance.
LEAST_ESTIMATED = 20  # The long side of an object whose edges may be estimated.


class Cutout(NamedTuple):
    """Holds an object without its background."""

    picture: Image.Image  # In Pillow's mode RGBa, whose colours are multiplied by the opacity.
    box: np.ndarray  # The label's corners within the picture.
    tight_box: np.ndarray  # The corners of what shows of the object, in the source image.


def cut_out(image: Image.Image, box: np.ndarray) -> Cutout | None:
    """Return the object in a box of an RGB image, or None if it can't be told from what is around.

    The background is taken to be a smooth gradient, which is fitted to a margin around the box.
    """
    margin = max(4, 0.15 * long_side(box))
    low = np.floor(box[:2] - margin).clip(0, image.size).astype(int)
    high = np.ceil(box[2:] + margin).clip(0, image.size).astype(int)
    if (high <= low).any():
        return None
    factor = -(-int((high - low).max()) // LONGEST_SIDE)
    pixels = np.asarray(image.crop((*low, *high)).reduce(factor), np.float32)
    inner = (box - np.tile(low, 2)) / factor
    y, x = np.indices(pixels.shape[:2]) + 0.5
    in_box = (x > inner[0]) & (x < inner[2]) & (y > inner[1]) & (y < inner[3])
    if in_box.all() or not in_box.any():
        return None

    background = _fit_background(pixels, ~in_box)
    contrast = np.abs(pixels - background).max(2)
    noise, peak = np.quantile(contrast[~in_box], 0.8), contrast[in_box].max()
    if peak < max(LEAST_CONTRAST, CONTRAST_OVER_NOISE * noise):
        return None
    shown = _strongest_patch(contrast, in_box, max(2.5 * noise, EDGE_SHARE * peak))
    if shown[[0, -1]].any() or shown[:, [0, -1]].any():
        return None  # It runs into something else, or off the image.

    opacity = ((contrast - noise) / (OPAQUE_SHARE * peak)).clip(0, 1)
    opacity *= ndimage.binary_dilation(shown, iterations=2)
    colours = (pixels - (1 - opacity[..., None]) * background) * (opacity[..., None] > 0)
    channels = np.dstack([colours, 255 * opacity]).round().clip(0, 255).astype(np.uint8)
    picture = Image.frombytes("RGBa", channels.shape[1::-1], channels.tobytes())
    rows, columns = (shown & in_box).nonzero()
    tight = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return Cutout(picture, inner, tight * factor + np.tile(low, 2))


def _fit_background(pixels: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the plane of colours that fits the known pixels, less the worst fifth of them."""
    terms = np.dstack([*np.indices(known.shape), np.ones(known.shape)])
    places, colours = terms[known], pixels[known]
    errors = np.abs(colours - places @ np.linalg.lstsq(places, colours, rcond=None)[0]).max(1)
    usual = errors <= np.quantile(errors, 0.8)
    return terms @ np.linalg.lstsq(places[usual], colours[usual], rcond=None)[0]


def _strongest_patch(contrast: np.ndarray, in_box: np.ndarray, least: float) -> np.ndarray:
    """Return the connected pixels that stand out most in the box, and so leave neighbours out."""
    stands_out = contrast > least
    # Thin arms and rotors fade in places, so small gaps are bridged.
    patches, _ = ndimage.label(ndimage.maximum_filter(stands_out, max(3, len(contrast) // 12)))
    counted = stands_out & in_box
    return stands_out & (patches == np.bincount(patches[counted], contrast[counted]).argmax())


def cut_out_objects(split: Split, index: int) -> list[Cutout | None]:
    """Return a cutout, or None, for each of the `Split.objects` of one image."""
    boxes, _ = split.objects(index)
    if len(boxes) == 0:
        return []
    image = split.read_image(index)
    return [cut_out(image, box) for box in boxes]


def tighten(split: Split, share: Share = alone) -> Split:
    """Return a split whose loose boxes are shrunk onto their objects.

    Where a large object's edges can't be found, its box loses the usual slack. Such a small one
    becomes a crowd region, which teaches nothing.
    """

    def tight_boxes(images: Sequence[int]) -> list[list[np.ndarray | None]]:
        return [[own and own.tight_box for own in cut_out_objects(split, i)] for i in images]

    found = itertools.chain.from_iterable(share(tight_boxes, range(len(split))))
    boxes, crowd = split.boxes.copy(), split.crowd.copy()
    for row, tight in zip(np.flatnonzero(~split.crowd), found, strict=True):
        if tight is None:
            crowd[row] = True
            continue
        corners = widened(tight, LEAST_SIDE).reshape(2, 2)
        boxes[row] = corners.clip(boxes[row, :2], boxes[row, 2:]).ravel()
    is_tight, is_lost = ~crowd, crowd & ~split.crowd
    if is_tight.any():
        # The usual slack gives a fair box for a large object, though not for a speck.
        estimates = split.boxes + np.median((boxes - split.boxes)[is_tight], axis=0)
        sides = estimates[:, 2:] - estimates[:, :2]
        is_estimated = is_lost & (sides.min(1) >= LEAST_SIDE) & (sides.max(1) >= LEAST_ESTIMATED)
        boxes[is_estimated], crowd[is_estimated] = estimates[is_estimated], False
    return replace(split, boxes=boxes, crowd=crowd, areas=area(boxes))
