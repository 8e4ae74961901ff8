"""Chooses the images, and the parts of them, that make each training input."""

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from uavkernels.data.augmentation import Augmentation, Piece, Sample, compose
from uavkernels.data.dataset import Split

CACHE_BYTES = 2 << 30  # Of decoded images, over all workers.
BACKGROUND_SHARE = 0.15  # Of crops, placed with no regard to objects.
MAX_REPEATS = 4
BYTES_PER_PIXEL = 4  # As Pillow stores RGB.


def scale_for_tiles(split: Split, size: tuple[int, int]) -> float:
    """Full resolution, unless 1 object in 10 would then be over half a tile long."""
    boxes = split.boxes[~split.crowd]
    long_side = np.quantile((boxes[:, 2:] - boxes[:, :2]).max(1), 0.9)
    return float(min(1.0, min(size) / 2 / long_side))


class TrainingSamples(Dataset[Sample]):
    """An endless sequence in which each sample depends on its index and the seed alone."""

    def __init__(
        self, split: Split, augmentation: Augmentation, scale: float, seed: int, workers: int = 0
    ) -> None:
        self.split, self.augmentation, self.scale, self.seed = split, augmentation, scale, seed
        self._cache_bytes = CACHE_BYTES // max(1, workers)
        self._cache: dict[int, Image.Image] = {}
        self._cached_bytes = 0
        self._orders: dict[int, np.ndarray] = {}
        counts = np.bincount(split.labels[~split.crowd], minlength=len(split.classes))
        self._rarity = np.sqrt(counts.max() / counts.clip(1))
        self._epoch = np.arange(len(split))
        if augmentation.tiled:
            self._epoch = np.repeat(self._epoch, self._repeats())
        fitting = CACHE_BYTES / (BYTES_PER_PIXEL * split.sizes.prod(1).mean())
        self._pool = int(np.clip(fitting, 1, len(self._epoch)))

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, 0, index])
        settings = self.augmentation
        size = np.array(settings.size[::-1])
        regions, meeting = [np.array([0, 0, *size])], None
        if random.random() < settings.mosaic:
            meeting = x, y = (size * random.uniform(0.25, 0.75, 2)).astype(int)
            columns, rows = ((0, x), (x, size[0])), ((0, y), (y, size[1]))
            regions = [np.array([x0, y0, x1, y1]) for y0, y1 in rows for x0, x1 in columns]

        # A mosaic's other images are recent ones, which are still decoded.
        earlier = np.abs(index - random.integers(1, self._pool + 1, len(regions) - 1))
        pieces = []
        for position, region in zip(random.permutation([index, *earlier]), regions, strict=True):
            image_index = self._image_at(int(position))
            image, (boxes, labels) = self._image(image_index), self.split.objects(image_index)
            zoom = 1 + settings.zoom * random.uniform(-1, 1)
            if settings.tiled:
                scale = np.full(2, self.scale * zoom)
                offset = self._crop_offset(
                    scale * image.size, boxes * scale[0], labels, region, random
                )
            else:
                scale = zoom * size / image.size
                if meeting is None:
                    offset = size * ((1 - zoom) / 2 + settings.shift * random.uniform(-1, 1, 2))
                else:
                    offset = meeting - zoom * size * (region[:2] < meeting)
            pieces.append(Piece(image, boxes, labels, scale, offset, region))
        return compose(pieces, settings, random)

    def _crop_offset(
        self,
        extent: np.ndarray,
        boxes: np.ndarray,
        labels: np.ndarray,
        region: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        """Mostly puts an object in the region, and keeps the region on the image where it can."""
        room = region[2:] - region[:2]
        if len(boxes) and random.random() >= BACKGROUND_SHARE:
            chances = self._rarity[labels]
            box = boxes[random.choice(len(boxes), p=chances / chances.sum())]
            corner = (box[:2] + box[2:]) / 2 - room * random.uniform(0.15, 0.85, 2)
        else:
            corner = extent * random.random(2) - room / 2
        return region[:2] - corner.clip(0, np.maximum(0, extent - room))

    def _repeats(self) -> np.ndarray:
        """How often each image comes up in one shuffle: more often if it holds a rare class."""
        present = [np.unique(self.split.objects(index)[1]) for index in range(len(self.split))]
        images_with = np.bincount(np.concatenate(present))
        wanted = np.sqrt(images_with.max() / images_with.clip(1)).round().clip(1, MAX_REPEATS)
        return np.array([wanted[labels].max(initial=1) for labels in present], dtype=int)

    def _image_at(self, position: int) -> int:
        shuffle, place = divmod(position, len(self._epoch))
        if shuffle not in self._orders:
            if len(self._orders) > 2:
                del self._orders[min(self._orders)]
            self._orders[shuffle] = np.random.default_rng([self.seed, 1, shuffle]).permutation(
                self._epoch
            )
        return int(self._orders[shuffle][place])

    def _image(self, index: int) -> Image.Image:
        image = self._cache.pop(index, None)
        if image is None:
            image = self.split.read_image(index)
            self._cached_bytes += BYTES_PER_PIXEL * image.width * image.height
        while self._cache and self._cached_bytes > self._cache_bytes:
            oldest = self._cache.pop(next(iter(self._cache)))
            self._cached_bytes -= BYTES_PER_PIXEL * oldest.width * oldest.height
        self._cache[index] = image
        return image
