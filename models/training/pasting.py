"""Pastes objects from plain backgrounds into training inputs, so that they appear in clutter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from uavkernels.data.boxes import iou, long_side, widened
from uavkernels.data.cutouts import LEAST_SIDE as LEAST_BOX_SIDE
from uavkernels.data.cutouts import Cutout, cut_out_objects
from uavkernels.data.dataset import Split
from uavkernels.models.training.augmentation import Augmentation, Sample, colour_matrix, draw_zoom

MOST_IMAGES = 4000  # That objects are cut from, and
MOST_BYTES = 256 << 20  # the memory that those take.
LEAST_SIDE = 12  # In pixels. In clutter, nobody could tell what a smaller object is.
LEAST_VISIBILITY = 20  # The mean change, in grey levels, of the pixels that an object covers.
TURNED_SHARE = 0.4
SPECK_SIDES = (3, 8)
LEAST_SPECK_VISIBILITY = 5
PLAIN_SPREAD = 3  # The most standard deviation, in grey levels, of what lies behind a speck.


class Stamp(NamedTuple):
    cutout: Cutout
    label: int


def collect_stamps(split: Split) -> list[Stamp]:
    """Return the objects that can be cut out of a split's images, or of a sample of many."""
    stamps, stored = [], 0
    for index in np.random.default_rng(0).permutation(len(split))[:MOST_IMAGES]:
        for cutout, label in zip(
            cut_out_objects(split, index), split.objects(index)[1], strict=True
        ):
            if cutout is not None and long_side(cutout.box) >= LEAST_SIDE:
                stamps.append(Stamp(cutout, label))
                stored += 4 * math.prod(cutout.picture.size)
        if stored > MOST_BYTES:
            break
    return stamps


def paste_objects(
    sample: Sample,
    stamps: Sequence[Stamp],
    scale: float,
    settings: Augmentation,
    random: np.random.Generator,
) -> Sample:
    """Return the sample with some more objects, at free places. Its pixels change in place."""
    pixels, boxes, labels = sample
    size = np.array(pixels.shape[1::-1])
    for _ in range(random.poisson(settings.paste)):
        cutout, label = stamps[int(random.integers(len(stamps)))]
        is_speck = settings.paste_specks > 0 and random.random() < settings.paste_specks
        picture, box = _varied(cutout, scale, settings, random, is_speck)
        if (size <= picture.size).any():
            continue
        corner = random.integers(0, size - picture.size + 1)
        place = np.array([*corner, *(corner + picture.size)])
        if (iou(place, boxes) > 0).any():
            continue
        behind = pixels[place[1] : place[3], place[0] : place[2]]
        if is_speck and behind.std((0, 1)).max() > PLAIN_SPREAD:
            continue
        channels = np.frombuffer(picture.tobytes(), np.uint8).reshape(*behind.shape[:2], 4)
        opacity = channels[..., 3:] / 255
        colours = channels[..., :3] @ colour_matrix(settings, random).T
        mixed = (colours + (1 - opacity) * behind).round().clip(0, 255)
        change = np.abs(mixed - behind).max(2, keepdims=True)
        # A dark object on a dark background would be a label with nothing in it.
        least = LEAST_SPECK_VISIBILITY if is_speck else LEAST_VISIBILITY
        if (change * opacity).sum() > least * opacity.sum():
            behind[:] = mixed
            boxes = np.vstack([boxes, box + np.tile(corner, 2)], dtype=np.float32)
            labels = np.append(labels, label)
    return Sample(pixels, boxes, labels)


def _varied(
    cutout: Cutout,
    scale: float,
    settings: Augmentation,
    random: np.random.Generator,
    is_speck: bool,
) -> tuple[Image.Image, np.ndarray]:
    """Return a cutout's picture at a random size and maybe mirrored, and its box in that."""
    if settings.paste_turn and random.random() < TURNED_SHARE:
        cutout = _turned(cutout, settings.paste_turn * random.uniform(-1, 1))
    side = scale * long_side(cutout.box)
    zoom = max(draw_zoom(settings, random, side, min(settings.size) / 2), LEAST_SIDE / side)
    if is_speck:
        zoom = random.uniform(*SPECK_SIDES) / side
    sides = np.ceil(np.multiply(cutout.picture.size, scale * zoom)).astype(int)
    picture = cutout.picture.resize(tuple(sides), Image.Resampling.BILINEAR)
    box = cutout.box * np.tile(sides / cutout.picture.size, 2)
    if random.random() < settings.flip:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        box[[0, 2]] = sides[0] - box[[2, 0]]
    if is_speck:
        box = widened(box, LEAST_BOX_SIDE)
    return picture, box


def _turned(cutout: Cutout, degrees: float) -> Cutout:
    """Return a cutout that is turned, with a new box around what shows of it."""
    picture = cutout.picture.rotate(degrees, Image.Resampling.BILINEAR, expand=True)
    box = picture.getchannel(3).point(lambda opacity: 255 * (opacity > 60)).getbbox()
    return cutout if box is None else cutout._replace(picture=picture, box=np.array(box, float))
