"""Whole scans with a runner whose right answers are known: scales, seams, crowds and batches."""

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import EnlargedFrame, ImageFrame
from uavkernels.data.tiling import TileGrid
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime import Detector, InferenceSettings
from uavkernels.runtime.passes import choose_passes, input_size
from uavkernels.runtime.scanning import LEAST_SPARE_PIXELS
from uavkernels.runtime.tiles import Cover, deduplicate

from .painted import FITTED, GREEN, RED, FindsPaint, assert_finds, crowd, detector, scene

pytestmark = pytest.mark.filterwarnings("error::uavkernels.errors.DataWarning")
FIXED = InferenceSettings(size=(256, 320), tiled=True, duplicate_iou=0.55)


@pytest.mark.parametrize("tile", [None, 192])
@pytest.mark.parametrize("side", [5, 64, 128, 139, 150, 300, 520, 600, 880])
def test_an_object_of_any_size_comes_back_once(side, tile):
    box = (101, 13, 101 + side, 13 + side)
    (result,) = detector(FITTED.with_scan(None, tile)).predict(scene(1200, 900, [box]))
    assert_finds(result, [box], 0.01 if side <= 128 else side / 30)


@pytest.mark.parametrize(
    ("tile", "sizes"),
    [
        (64, {(64, 64), (192, 192)}),
        (384, {(384, 384), (288, 384), (192, 192)}),
        (4096, {(4096, 4096), (288, 384), (192, 192)}),
    ],
)
def test_a_chosen_tile_is_for_the_finest_pass_and_limits_the_coarse_ones(tile, sizes):
    settings = FITTED.with_scan(None, tile)
    assert {each.tile for each in choose_passes((900, 1200), settings)} == sizes
    assert max(input_size((tile * 9 // 16,) * 2, settings)) <= tile
    assert InferenceSettings.model_validate_json(settings.model_dump_json()) == settings
    assert "tile" not in FITTED.model_dump()


def test_objects_on_the_seams_of_fitted_tiles_come_back_once():
    boxes = [(x, y, x + 50, y + 14) for y, x in enumerate(range(1000, 1300, 17)) for y in [20 * y]]
    spotter = detector()
    assert_finds(spotter.predict(scene(2300, 400, boxes))[0], boxes)
    assert spotter.runner.shapes[0] == spotter.runner.shapes[1]


def test_a_small_object_in_front_of_a_large_one_of_another_class_survives():
    large, small = (100, 100, 400, 400), (200, 200, 230, 230)
    (result,) = detector().predict(scene(640, 512, [large], [small]))
    assert_finds(result, [large, small], 5)
    assert sorted(result.class_index) == [RED, GREEN]


@pytest.mark.parametrize(
    ("scale", "side", "is_found"),
    [
        (None, 2, False),
        (2, 4, True),
        (4, 2, True),
        (0.5, 4, False),
        (0.5, 16, True),
        (0.3, 40, True),
    ],
)
def test_the_scale_sets_the_finest_pass(scale, side, is_found):
    small, large = (20, 20, 20 + side, 20 + side), (80, 40, 280, 230)
    (result,) = detector(FITTED.with_scan(scale, None)).predict(scene(320, 240, [small, large]))
    assert_finds(result, [small, large] if is_found else [large], 7)


def test_a_scale_makes_a_stretching_model_use_tiles():
    spotter, box = (
        detector(FIXED.replace(size=64, tiled=False).with_scan(1, None)),
        (200, 90, 205, 95),
    )
    assert_finds(spotter.predict(scene(320, 240, [box]))[0], [box])


@pytest.mark.parametrize(
    ("settings", "scale", "tile", "message"),
    [
        *((FITTED, scale, None, "scale must be") for scale in (0, -1, 4.1, float("nan"))),
        *((FITTED, None, tile, "tile must be") for tile in (0, 63, 10**6)),
        (FIXED, None, 192, "only works on inputs of 320x256"),
    ],
)
def test_a_bad_scale_or_tile_is_refused(settings, scale, tile, message):
    with pytest.raises(InputError, match=message):
        settings.with_scan(scale, tile)


def test_an_enlarged_frames_windows_are_those_of_the_whole():
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    )
    whole = np.asarray(image.resize((103, 75), Image.Resampling.BILINEAR), int)
    frame = EnlargedFrame(ImageFrame(image), (103, 75))
    for left, top, right, bottom in [(0, 0, 103, 75), (17, 9, 60, 31), (90, 70, 103, 75)]:
        window = frame.pixels((left, top, right, bottom))
        assert np.abs(window - whole[top:bottom, left:right]).max() <= 1


@pytest.mark.parametrize(
    ("settings", "count", "size"),
    [
        (FITTED, 80, (640, 512)),
        (FITTED, 80, (1920, 1080)),
        (FITTED, 800, (1920, 1080)),
        (FITTED, 120, (200, 200)),
        (FIXED, 60, (320, 256)),
        (FIXED.replace(tiled=False), 60, (320, 256)),
    ],
)
def test_a_crowd_comes_back_whole(settings, count, size):
    boxes = crowd(count, *size)
    assert_finds(detector(settings).predict(scene(*size, boxes))[0], boxes, 1)


def test_a_few_objects_take_no_second_look():
    spotter = detector()
    spotter.predict(scene(640, 512, crowd(20, 640, 512)))
    assert spotter.runner.pixels_seen <= 1.3 * 640 * 512


def test_a_crowds_boxes_depend_neither_on_the_threshold_nor_on_the_batch():
    frames = [scene(400, 300, crowd(count, 400, 300)) for count in (90, 1, 0, 130)]
    frames.insert(2, scene(700, 200, crowd(50, 700, 200)))
    expected = detector(batch_size=1).predict(frames, 0.85)
    assert [len(result.xyxy) for result in expected] == [90, 1, 50, 0, 130]
    assert detector(batch_size=3).predict(frames, 0.05) == expected
    assert detector().predict(frames) == expected


def test_a_frame_does_not_wait_for_later_ones_to_fill_a_batch_of_coarse_tiles():
    taken = []
    camera = (taken.append(i) or scene(640, 512) for i in range(5))
    assert [len(taken) for _ in detector().stream(camera)] == [1, 2, 3, 4, 5]


class OneQueryEach(FindsPaint):
    def propose(self, image):
        return list(super().propose(image))[::3]


def test_a_papers_model_gets_one_look_and_each_file_with_a_crowd_is_named_once(tmp_path):
    page = Image.fromarray(scene(320, 256, crowd(60, 320, 256)))
    page.save(tmp_path / "flock.tif", save_all=True, append_images=[page])
    Image.fromarray(scene(320, 256, crowd(30, 320, 256))).save(tmp_path / "few.png")
    with pytest.warns(DataWarning, match=r"flock\.tif has a crowd") as caught:
        results = Detector(OneQueryEach(InferenceSettings(size=(256, 320)))).predict(tmp_path)
    assert (len(caught), [len(result.xyxy) for result in results]) == (1, [30, 40, 40])


class SeesObjectsEverywhere(FindsPaint):
    def propose(self, image):
        corners = np.random.default_rng(0).uniform(0, 0.9, (400, 2)) * image.shape[1::-1]
        return ((RED, 0.9, (*corner, *corner + 4)) for corner in corners)


@pytest.mark.parametrize("settings", [FITTED, FIXED])
def test_the_work_for_a_model_whose_every_query_scores_high_is_bounded(settings):
    runner = SeesObjectsEverywhere(settings)
    with pytest.warns(DataWarning, match="a picture has a crowd"):
        Detector(runner).predict(scene(320, 256))
    assert runner.pixels_seen <= LEAST_SPARE_PIXELS + 2 * 320 * 256


def test_only_a_runner_for_any_size_takes_any_size():
    pixels = np.zeros((1, 200, 300, 3), np.uint8)
    assert detector().runner(pixels).boxes.shape[0] == 1
    for settings, bad in [(FIXED, pixels), (FITTED, pixels[0]), (FITTED, pixels[:, :0])]:
        with pytest.raises(InputError, match="pixels must be uint8"):
            detector(settings).runner(bad)


@pytest.mark.parametrize("scene_side", [192, 100])
def test_a_lone_tile_gives_what_merging_it_would(scene_side):
    """In the smaller scene, boxes reach into the grey, and some coincide once they are cut."""
    random, grid = np.random.default_rng(0), TileGrid((scene_side,) * 2, (192, 192), 0)
    corners = random.uniform(60, 100, (60, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 90, (60, 2))]).astype(np.float32)
    frame = ImageFrame(Image.new("RGB", (scene_side,) * 2))
    cover = Cover(frame, grid, (192, 192), FITTED)
    cover.tiles[0].add(DetectionArrays(boxes, random.random(60), np.zeros(60, int)), 1000)
    expected = deduplicate(grid.merge([cover.tiles[0].found(0)]), FITTED)
    for found, wanted in zip(cover.found(0), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
