"""Chooses the images, and the parts of them, that make each training input."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from uavkernels.data.boxes import centre, long_side
from uavkernels.data.dataset import Marks, Split, hide_unlabelled
from uavkernels.models.training.augmentation import (
    Augmentation,
    Piece,
    Sample,
    compose,
    draw_zoom,
)
from uavkernels.models.training.degradation import degrade
from uavkernels.models.training.ordering import (
    CACHE_BYTES,
    LANES,
    ImageOrder,
    TileOrder,
)
from uavkernels.models.training.pasting import Stamp, paste_objects
from uavkernels.runtime.passes import STEP

MOST_ALARM_SHARE = 0.75  # Of an image's crops.
EVEN_WEIGHT = 0.1  # With false alarms of this total weight, an image gets half of that share.
# Enlarged objects are blurred. Unless enlarged clutter is as common, a model learns that blur means
# an object.
ENLARGED_ALARM_SHARE = 0.5
MOST_HEADER_BYTES = 32  # Of a PPM file.


def scale_for_tiles(split: Split, size: tuple[int, int]) -> float:
    """Full resolution, unless 1 object in 10 would then be over half a tile long."""
    boxes = split.boxes[~split.crowd]
    return float(min(1.0, min(size) / 2 / np.quantile(long_side(boxes), 0.9)))


def order_of(
    split: Split, settings: Augmentation, seed: int, lanes: int = LANES
) -> ImageOrder | TileOrder:
    if not settings.scene_tile:
        tiled = settings.tiled
        return ImageOrder(
            split, seed, tiled and settings.balance, tiled and settings.by_area, lanes
        )
    height, width = (
        round(side * settings.scene_tile / max(settings.size)) for side in settings.size
    )
    return TileOrder(split, seed, (height, width), settings.scene_overlap / settings.scene_tile)


def _as_array(image: Image.Image) -> np.ndarray:
    """Return an image's pixels, which follow a PPM file's header. NumPy would copy them thrice."""
    size = 3 * image.width * image.height
    file = io.BytesIO(bytes(MOST_HEADER_BYTES + size))
    image.save(file, "PPM")
    pixels = np.frombuffer(file.getbuffer(), np.uint8, size, file.tell() - size)
    return pixels.reshape(image.height, image.width, 3)


class TrainingSamples(Dataset[Sample]):
    """An endless sequence in which each sample depends on its index and the seed alone."""

    def __init__(
        self,
        split: Split,
        augmentation: Augmentation,
        scale: float,
        seed: int,
        workers: int = 0,
        stamps: Sequence[Stamp] = (),
        false_alarms: Marks | None = None,
        lanes: int = LANES,
    ) -> None:
        self.stamps, self.false_alarms = stamps, false_alarms
        self.split, self.augmentation, self.scale, self.seed = split, augmentation, scale, seed
        self._cache_bytes = CACHE_BYTES // max(1, workers)
        self._cache: dict[int, np.ndarray] = {}
        self._cached_bytes = 0
        self._order = order_of(split, augmentation, seed, lanes)
        counts = np.bincount(split.labels[~split.crowd], minlength=len(split.classes))
        stretch = np.sqrt(np.prod(augmentation.size) / np.median(split.sizes.prod(1)))
        self._usual_scale = scale if augmentation.tiled or augmentation.scene_tile else stretch
        self._rarity = np.ones(len(counts))
        if augmentation.balance:
            self._rarity = np.sqrt(counts.max() / counts.clip(1))

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, 0, index])
        settings = self.augmentation
        size = np.array(settings.size[::-1])
        regions, meeting = [np.array([0, 0, *size])], None
        if random.random() < settings.mosaic:
            meeting = x, y = (size * random.uniform(0.25, 0.75, 2)).astype(int)
            columns, rows = ((0, x), (x, size[0])), ((0, y), (y, size[1]))
            regions = [np.array([x0, y0, x1, y1]) for y0, y1 in rows for x0, x1 in columns]

        pieces = []
        for view, region in zip(
            self._order.views(index, len(regions), random), regions, strict=True
        ):
            image, (boxes, labels) = self._image(view.image), self.split.objects(view.image)
            zoom = 1 + settings.zoom * random.uniform(-1, 1)
            if settings.tiled:
                scale, offset = self._crop(view.image, self.scale * zoom, region, random)
            else:
                scale = zoom * size / view.sides
                if meeting is None:
                    offset = size * ((1 - zoom) / 2 + settings.shift * random.uniform(-1, 1, 2))
                else:
                    offset = meeting - zoom * size * (region[:2] < meeting)
                # Only the view shows, and not the scene around it.
                shown = np.ceil(offset - 1e-6), np.floor(offset + zoom * size + 1e-6)
                region, offset = (
                    region.reshape(2, 2).clip(*shown).ravel(),
                    offset - view.origin * scale,
                )
            pieces.append(Piece(image, boxes, labels, scale, offset, region))
        sample = compose(pieces, settings, random)
        if self.stamps:
            sample = paste_objects(sample, self.stamps, self._usual_scale, settings, random)
        return sample._replace(pixels=degrade(sample.pixels, settings.degrade, random))

    def _crop(
        self, image: int, scale: float, region: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an image's scale and offset, which mostly put an object in the region.

        The region stays on the image where it can.
        """
        settings, room = self.augmentation, region[2:] - region[:2]
        boxes, labels = self.split.objects(image)
        box = self._draw_false_alarm(image, random)
        if box is not None:
            # One that is too large for a crop came from a coarser pass, and is shown as there.
            while scale * long_side(box) > min(settings.size) * 0.6:
                scale /= STEP
            if settings.zoom_range > 1 and random.random() < ENLARGED_ALARM_SHARE:
                fitting = max(1, 0.8 * room.min() / (scale * long_side(box)))
                scale *= min(settings.zoom_range ** random.random(), fitting)
        elif len(boxes) and random.random() >= settings.background_share:
            chances = self._rarity[labels]
            box = boxes[random.choice(len(boxes), p=chances / chances.sum())]
            side = scale * long_side(box)
            scale *= draw_zoom(settings, random, side, 0.8 * room.min())
        elif settings.zoom_range > 1:
            scale *= settings.zoom_range ** random.uniform(-1, 1)

        extent = scale * self.split.sizes[image]
        if box is None:
            corner = extent * random.random(2) - room / 2
        else:
            corner = centre(box * scale) - room * random.uniform(0.15, 0.85, 2)
        return np.full(2, scale), region[:2] - corner.clip(0, np.maximum(0, extent - room))

    def _draw_false_alarm(self, image: int, random: np.random.Generator) -> np.ndarray | None:
        """Return the box of one of an image's false alarms, the more often the worse they are."""
        if self.false_alarms is None:
            return None
        _, boxes, scores = self.false_alarms.in_image(image)
        weights = scores**3  # Every image has weak ones, which must not crowd out its objects.
        total = weights.sum()
        if total == 0 or random.random() >= MOST_ALARM_SHARE * total / (total + EVEN_WEIGHT):
            return None
        return boxes[random.choice(len(boxes), p=weights / total)]

    def _image(self, index: int) -> np.ndarray:
        image = self._cache.pop(index, None)
        if image is None:
            decoded = self.split.read_image(index)
            hide_unlabelled(decoded, self.split, index)
            image = _as_array(decoded)
            self._cached_bytes += image.nbytes
        while self._cache and self._cached_bytes > self._cache_bytes:
            self._cached_bytes -= self._cache.pop(next(iter(self._cache))).nbytes
        self._cache[index] = image
        return image
