import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.dataset import Category, DetectionArrays, Marks, Split
from uavkernels.models.training import loading, ordering, sampling
from uavkernels.models.training.augmentation import Augmentation, Piece, Sample, compose, stitch
from uavkernels.models.training.degradation import degrade
from uavkernels.models.training.mining import NO_ALARMS, mine_false_alarms
from uavkernels.models.training.ordering import ImageOrder
from uavkernels.models.training.pasting import collect_stamps, paste_objects
from uavkernels.models.training.ranks import ALONE
from uavkernels.models.training.sampling import TrainingSamples, scale_for_tiles
from uavkernels.progress import progress_bars

NO_RECOLOURING = {"hue": 0, "saturation": 0, "brightness": 0}
BOXES = np.array([[10.0, 20, 40, 44], [120, 60, 170, 100]])
NO_MARKS = Marks(np.zeros(0, int), np.zeros((0, 4)), np.zeros(0, int))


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
        protocol="coco",
        classes=(Category(1, "red"), Category(2, "green")),
        paths=np.array(paths, dtype=str),
        ids=np.arange(6).astype(str),
        sizes=np.tile([200, 120], (6, 1)),
        starts=np.arange(0, 13, 2),
        boxes=np.tile(BOXES, (6, 1)),
        labels=np.tile([0, 1], 6),
        areas=np.ones(12),
        crowd=np.zeros(12, bool),
        difficult=np.zeros(12, bool),
        numeric_ids=np.ones(6, bool),
        stated_rows=np.arange(12),
        regions=NO_MARKS,
        without_area=NO_MARKS,
    )


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize(
    ("size", "view"),
    [
        *((size, {"tiled": tiled}) for size in [(96, 160), (256, 256)] for tiled in (False, True)),
        ((96, 160), {"tiled": True, "zoom_range": 3, "by_area": True}),
        ((96, 160), {"tiled": True, "paste": 3}),
        ((256, 256), {"paste": 3}),
        ((88, 128), {"scene_tile": 160, "scene_overlap": 20}),
        ((256, 256), {"scene_tile": 300}),
    ],
)
def test_boxes_follow_their_pixels(split, mosaic, size, view):
    settings = Augmentation(size=size, mosaic=mosaic, **view, **NO_RECOLOURING)
    stamps = collect_stamps(split) if settings.paste else ()
    samples = TrainingSamples(split, settings, 0.8, 0, stamps=stamps)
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
    monkeypatch.setattr(sampling, "CACHE_BYTES", 2 * 200 * 120 * 3)
    samples = TrainingSamples(split, Augmentation(size=64), 1, 0)
    for index in range(20):
        samples[index]
    assert len(samples._cache) == 2


@pytest.mark.parametrize(("workers", "ranks"), [(1, 1), (4, 1), (12, 1), (3, 2), (4, 8)])
def test_each_worker_decodes_one_image_for_a_mosaic(split, monkeypatch, workers, ranks):
    """The set is far larger than the cache. This follows the first worker of the last rank."""
    count, batch, decoded = 20_000, 4, []
    many = dataclasses.replace(
        split,
        paths=np.arange(count),
        sizes=np.tile([8, 8], (count, 1)),
        starts=np.zeros(count + 1, int),
    )
    for module in (ordering, sampling):
        monkeypatch.setattr(module, "CACHE_BYTES", 96 * 8 * 8 * 3)
    monkeypatch.setattr(
        Split, "read_image", lambda _, i: decoded.append(i) or Image.new("RGB", (8, 8))
    )
    lanes = loading.count_lanes(batch * ranks, ranks)
    samples = TrainingSamples(many, Augmentation(size=64), 1, 0, workers, lanes=lanes)
    own = [index for index in range(count) if index // batch % ranks == ranks - 1][::workers]
    for index in own[:60]:
        samples[index]
    decoded.clear()
    for index in own[60:100]:
        samples[index]
    assert len(decoded) == 40


def test_a_mosaic_joins_four_different_images(split):
    many = dataclasses.replace(split, paths=np.arange(500), sizes=np.tile([8, 8], (500, 1)))
    order, random = ImageOrder(many, 0, balanced=False), np.random.default_rng(0)
    mosaics = [{view.image for view in order.views(place, 4, random)} for place in range(300)]
    assert {len(images) for images in mosaics} == {4}


@pytest.mark.parametrize(
    ("cores", "ranks", "on_scenes", "workers"),
    [(1, 1, False, 1), (6, 1, False, 4), (64, 1, False, 12), (64, 8, False, 6), (64, 1, True, 6)],
)
def test_the_workers_follow_a_ranks_cores(monkeypatch, cores, ranks, on_scenes, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert loading.choose_workers(12, on_scenes) == workers


@pytest.mark.parametrize("scale", [0.3, 0.71, 2.6])
@pytest.mark.parametrize("side", [40, 256])
def test_a_piece_is_the_whole_image_resized(scale, side):
    """Large windows are reduced by torch, and the others by Pillow from a part of the image."""
    random = np.random.default_rng(0)
    image = Image.fromarray(random.integers(256, size=(50, 60, 3), dtype=np.uint8))
    image, box = image.resize((1200, 1000)), np.array([[106.0, 109, 110, 113]])
    offset, region = np.full(2, -100.4 * scale), np.array([0, 0, side, side])
    piece = Piece(np.array(image), box, np.zeros(1), np.full(2, scale), offset, region)
    settings = Augmentation(size=256, flip=0, **NO_RECOLOURING)
    pixels, boxes, _ = compose([piece], settings, random)
    window = (100.4, 100.4, *[100.4 + side / scale] * 2)
    expected = np.array(image.resize((side, side), Image.Resampling.BILINEAR, window), int)
    assert np.abs(pixels[:side, :side] - expected).mean() < (4 if side / scale > 362 else 0.01)
    np.testing.assert_allclose(boxes, (box - 100.4) * scale, atol=0.5)


def test_large_objects_shrink_to_fit_a_tile(split):
    assert scale_for_tiles(split, (192, 192)) == 1
    assert scale_for_tiles(dataclasses.replace(split, boxes=8 * split.boxes), (200, 300)) == 0.25


def test_an_epoch_of_tiles_shows_each_once_at_full_resolution(split):
    still = {"mosaic": 0, "zoom": 0, "shift": 0, "flip": 0, **NO_RECOLOURING}
    settings = Augmentation(size=100, scene_tile=100, scene_overlap=20, **still)
    samples, scene = TrainingSamples(split, settings, 1, 0), np.asarray(split.read_image(0))
    tiles = [scene[y : y + 100, x : x + 100].tobytes() for y in (0, 20) for x in (0, 50, 100)]
    assert sampling.order_of(split, settings, 0).views_per_epoch == 36
    for epoch in (range(36), range(36, 72)):
        assert sorted(samples[index].pixels.tobytes() for index in epoch) == sorted(6 * tiles)


def test_an_ignored_region_is_greyed_out_but_not_an_object_in_it(split):
    regions = Marks(np.array([1]), np.array([[0.0, 0, 60, 50]]), np.array([False]))
    split, image = dataclasses.replace(split, regions=regions), split.read_image(1)
    sampling.hide_unlabelled(image, split, 1)
    found = [image.getpixel(place) for place in [(5, 5), (20, 30), (65, 5)]]
    assert found == [(114, 114, 114), (255, 0, 0), (0, 0, 0)]


def test_zoom_range_spreads_the_sizes_but_keeps_objects_visible_and_in_the_crop(split):
    one = split.subset(np.arange(1), "train")
    one = dataclasses.replace(one, crowd=np.array([False, True]))
    options = {"size": 96, "tiled": True, "mosaic": 0, "zoom": 0, "background_share": 0}
    samples = TrainingSamples(one, Augmentation(zoom_range=8, **options), 1.0, 0)
    widths = np.concatenate([np.diff(samples[n].boxes[:, ::2]) for n in range(200)])
    assert 4 <= widths.min() < 7
    assert 65 < widths.max() <= 0.8 * 96 + 1e-3


def test_by_area_repeats_the_images_that_are_larger_than_most(split):
    sizes = split.sizes * [[3], [1], [1], [1], [1], [1]]
    order = ImageOrder(dataclasses.replace(split, sizes=sizes), 0, balanced=True, by_area=True)
    random = np.random.default_rng(0)
    images = [order.views(position, 1, random)[0].image for position in range(8)]
    assert np.bincount(images).tolist() == [3, 1, 1, 1, 1, 1]


def test_an_object_is_pasted_only_where_it_shows_and_covers_no_other(split):
    settings = Augmentation(size=128, paste=30, zoom=0, **NO_RECOLOURING)
    red = np.full((128, 128, 3), (255, 0, 0), np.uint8)
    sample = Sample(red, np.array([[0, 0, 128, 40]], np.float32), np.array([0]))
    pixels, boxes, labels = paste_objects(
        sample, collect_stamps(split), 0.5, settings, np.random.default_rng(0)
    )
    assert len(labels) > 2
    assert set(labels[1:]) == {1}
    assert boxes[1:, 1].min() >= 40
    assert (pixels[:40] == (255, 0, 0)).all()


@pytest.mark.parametrize("option", [{"paste_turn": 90}, {"paste_specks": 1}])
def test_a_turned_object_or_a_speck_has_a_close_box(split, option):
    settings, stamps = Augmentation(size=192, paste=1, **option), collect_stamps(split)
    shapes = set()
    for seed in range(30):
        empty = Sample(np.zeros((192, 192, 3), np.uint8), np.zeros((0, 4)), np.zeros(0, int))
        pixels, boxes, _ = paste_objects(empty, stamps, 1, settings, np.random.default_rng(seed))
        if len(boxes) == 1:
            shown = Image.fromarray(pixels.max(2) > 40).getbbox()
            np.testing.assert_allclose(boxes[0], shown, atol=2.6)
            shapes.add(tuple(boxes[0, 2:] - boxes[0, :2]))
    if "paste_turn" in option:
        assert any(height > width for width, height in shapes)
    else:
        assert 5.99 < np.min(list(shapes)) <= np.max(list(shapes)) < 10


def test_no_speck_is_pasted_into_clutter(split):
    random = np.random.default_rng(0)
    clutter = random.integers(256, size=(64, 64, 3), dtype=np.uint8)
    settings = Augmentation(size=64, paste=20, paste_specks=1)
    empty = Sample(clutter, np.zeros((0, 4)), np.zeros(0, int))
    assert len(paste_objects(empty, collect_stamps(split), 1, settings, random).labels) == 0


def test_stitched_boxes_follow_their_pixels(split):
    samples = TrainingSamples(split, Augmentation(size=(64, 96), tiled=True), 1.0, 0)
    parts = [samples[index] for index in range(4)]
    whole = stitch(parts)

    def contents(sample):
        corners = np.ceil(sample.boxes.round(2)).astype(int)
        return [sample.pixels[y0:y1, x0:x1].tolist() for x0, y0, x1, y1 in corners]

    assert whole.pixels.shape == (128, 192, 3)
    assert contents(whole) == [content for part in parts for content in contents(part)] != []
    assert whole.labels.tolist() == [label for part in parts for label in part.labels]


def test_degrading_changes_pixels_but_moves_nothing(split):
    pixels = np.array(split.read_image(0))
    assert degrade(pixels, 0, np.random.default_rng(0)) is pixels
    worse = degrade(pixels, 1, np.random.default_rng(0))
    assert (worse.dtype, worse.shape) == (np.uint8, pixels.shape)
    assert np.abs(worse.astype(int) - pixels).mean() > 5
    assert np.corrcoef(worse.ravel(), pixels.ravel())[0, 1] > 0.9


def mine(split, boxes, scores, earlier=NO_ALARMS):
    found = DetectionArrays(np.array(boxes, float), np.array(scores), np.zeros(len(scores), int))
    detector = SimpleNamespace(find=lambda images, _: (found for _ in images))
    with progress_bars(False) as bars:
        return mine_false_alarms(detector, split, earlier, bars, ALONE)


def test_mining_keeps_confident_boxes_away_from_the_labels_and_lets_old_ones_fade(split):
    wrong, other, faint, part = (
        [60, 90, 70, 100],
        [90, 5, 99, 15],
        [0, 99, 9, 109],
        [12, 22, 18, 28],
    )
    first = mine(split, [BOXES[0], part, wrong, other, faint], [0.9, 0.8, 0.6, 0.5, 0.02])
    assert first.images.tolist() == np.arange(6).repeat(2).tolist()
    _, boxes, scores = mine(split, [other], [0.1], first).in_image(3)
    assert (boxes.tolist(), scores.tolist()) == ([wrong, other], [0.3, 0.1])


def test_crops_go_to_false_alarms_and_label_nothing_there(split):
    pixels = np.array(split.read_image(0))
    pixels[100:110, 60:70, 2] = 255
    for path in split.paths:
        Image.fromarray(pixels).save(path)
    options = {"size": 64, "tiled": True, "mosaic": 0, "background_share": 0, **NO_RECOLOURING}

    def share_with_blue(alarms):
        samples = TrainingSamples(split, Augmentation(**options), 2.0, 0, false_alarms=alarms)
        return np.mean([(samples[n].pixels[..., 2] > 200).any() for n in range(60)])

    assert share_with_blue(None) < 0.1
    assert 0.35 < share_with_blue(mine(split, [[60, 100, 70, 110]], [0.9])) < 0.75


def test_without_balance_a_rare_class_gets_no_more_than_its_share(split):
    rare = dataclasses.replace(split, labels=np.array([1] + [0] * 11))

    def share(balance):
        settings = Augmentation(size=64, tiled=True, mosaic=0, background_share=0, balance=balance)
        samples = TrainingSamples(rare, settings, 1.0, 0)
        return np.mean([1 in samples[index].labels for index in range(200)])

    assert share(False) < 0.13 < 0.18 < share(True)
