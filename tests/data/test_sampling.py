import dataclasses

import numpy as np
import pytest
from PIL import Image

from uavkernels.data import sampling
from uavkernels.data.augmentation import Augmentation
from uavkernels.data.dataset import Category, Split
from uavkernels.data.sampling import TrainingSamples, scale_for_tiles

NO_RECOLOURING = {"hue": 0, "saturation": 0, "brightness": 0}
BOXES = np.array([[10.0, 20, 40, 44], [120, 60, 170, 100]])


@pytest.fixture
def split(tmp_path):
    """Black images with a red object of class 0 and a green one of class 1."""
    pixels = np.zeros((120, 200, 3), np.uint8)
    for channel, (x0, y0, x1, y1) in enumerate(BOXES.astype(int)):
        pixels[y0:y1, x0:x1, channel] = 255
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for path in paths:
        Image.fromarray(pixels).save(path)
    return Split(
        name="train",
        source=tmp_path,
        classes=(Category(1, "red"), Category(2, "green")),
        paths=np.array(paths, dtype=str),
        sizes=np.tile([200, 120], (6, 1)),
        starts=np.arange(0, 13, 2),
        boxes=np.tile(BOXES, (6, 1)),
        labels=np.tile([0, 1], 6),
        areas=np.ones(12),
        crowd=np.zeros(12, bool),
    )


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("size", [(96, 160), (256, 256)])
def test_boxes_follow_their_pixels(split, tiled, mosaic, size):
    samples = TrainingSamples(
        split, Augmentation(size=size, tiled=tiled, mosaic=mosaic, **NO_RECOLOURING), 0.8, 0
    )
    coloured = boxed = 0
    for index in range(40):
        pixels, boxes, labels = samples[index]
        assert pixels.shape == (*size, 3)
        unexplained = pixels[..., :2] > 127
        coloured += unexplained.sum()
        for (x0, y0, x1, y1), label in zip(boxes.round().astype(int), labels, strict=True):
            assert (pixels[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1, label] > 127).all()
            boxed += unexplained[y0:y1, x0:x1, label].sum()
            unexplained[y0:y1, x0:x1, label] = False
    assert boxed > 0.9 * coloured > 0  # The rest are slivers of cut objects.


def test_with_no_augmentation_a_sample_is_the_image(split):
    settings = Augmentation(size=(120, 200), mosaic=0, zoom=0, shift=0, flip=0, **NO_RECOLOURING)
    pixels, boxes, _ = TrainingSamples(split, settings, 1, 0)[0]
    assert np.array_equal(pixels, split.read_image(0))
    assert np.array_equal(boxes, BOXES)


def test_a_sample_depends_on_its_index_and_seed_alone(split):
    first, second, other = (
        TrainingSamples(split, Augmentation(size=64), 1, seed) for seed in (0, 0, 1)
    )
    in_order = [first[index].pixels for index in range(30)]
    assert np.array_equal(second[29].pixels, in_order[29])
    assert np.array_equal(second[3].pixels, in_order[3])
    assert not np.array_equal(other[3].pixels, in_order[3])


def test_the_cache_keeps_to_its_budget(split, monkeypatch):
    monkeypatch.setattr(sampling, "CACHE_BYTES", 2 * 200 * 120 * 4)
    samples = TrainingSamples(split, Augmentation(size=64), 1, 0)
    for index in range(20):
        samples[index]
    assert len(samples._cache) == 2


def test_large_objects_shrink_to_fit_a_tile(split):
    assert scale_for_tiles(split, (192, 192)) == 1
    assert scale_for_tiles(dataclasses.replace(split, boxes=8 * split.boxes), (200, 300)) == 0.25
