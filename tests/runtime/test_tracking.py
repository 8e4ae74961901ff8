"""`Detector.track`, with a runner that finds painted squares."""

import pickle

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from uavkernels.data.frames import ImageFrame
from uavkernels.errors import InputError
from uavkernels.runtime import InferenceSettings, Tracker
from uavkernels.runtime.passes import choose_passes
from uavkernels.runtime.tracking.camera import CameraMotion
from uavkernels.runtime.tracking.looks import Looks
from uavkernels.runtime.tracking.motion import Motion
from uavkernels.runtime.tracking.views import count_pixels

from .painted import FITTED, assert_finds, detector, scene

HD = 1920, 1080
SETTINGS = {
    "fitted": FITTED,
    "half scale": FITTED.with_scan(0.5, None),
    "enlarged": FITTED.with_scan(1.5, None),
    "own tiles": FITTED.with_scan(None, 256),
    "one size": InferenceSettings(size=(128, 160), tiled=True),
    "stretched": InferenceSettings(size=(256, 320)),
}


def square(x, y, side=12):
    return [x, y, x + side, y + side]


def whole_scan(size, settings=FITTED):
    return sum(each.count_pixels() for each in choose_passes(size[::-1], settings))


def at(*centres, side=10):
    return [Motion(np.array(centre, float), side) for centre in centres]


@pytest.mark.parametrize("kind", SETTINGS)
def test_any_kind_of_model_follows_a_square_across_the_seams(kind):
    boxes = [square(20 + 36 * n, 30 + 24 * n) for n in range(16)]
    results = list(detector(SETTINGS[kind]).track((scene(640, 512, [b]) for b in boxes), fps=15))
    assert [result.track_id.tolist() for result in results] == [[1]] * 16
    for result, box in zip(results, boxes, strict=True):
        assert_finds(result, [box], tolerance=2)
    assert [event.event for result in results for event in result.events] == ["confirmed"]
    assert [result.seconds for result in results] == pytest.approx(np.arange(16) / 15, abs=1e-6)


def test_an_object_that_grows_past_a_window_keeps_its_identity_and_has_one_box():
    boxes = [square(20 + 2 * n, 30, round(40 * 1.1**n)) for n in range(23)]
    results = list(detector().track((scene(800, 600, [box]) for box in boxes), fps=15))
    for result, box in zip(results, boxes, strict=True):
        assert result.track_id.tolist() == [1]
        assert_finds(result, [box], tolerance=4)


def test_a_hovering_object_is_found_within_the_sweep_for_a_fraction_of_the_pixels():
    looking, hovering = detector(), square(1250, 700)
    pictures = [Image.fromarray(scene(1280, 720, boxes)) for boxes in ([], [hovering])]
    results = list(looking.track(ImageFrame(pictures[n >= 3]) for n in range(33)))
    assert_finds(results[3 + 15], [hovering])
    assert results[-1].detections[0].confirmed
    assert looking.runner.pixels_seen < 33 * whole_scan((1280, 720)) / 5
    assert len({shape[1:] for shape in looking.runner.shapes}) <= 4  # Each costs a plan.


def test_with_no_sweep_every_frame_is_scanned_whole():
    looking = detector()
    list(looking.track([scene(640, 512, [square(9, 9)])] * 3, sweep=0))
    assert looking.runner.pixels_seen == 3 * whole_scan((640, 512))


@pytest.mark.parametrize("size", [HD, (3840, 2160), (641, 479), (100, 3000)])
@pytest.mark.parametrize(("sweep", "fps"), [(0.5, 30), (2, 7), (0.2, 60)])
def test_every_pixel_is_looked_at_in_every_sweep(size, sweep, fps):
    looks = Looks(size, FITTED, sweep)
    frames = [looks.choose([], 1 / fps) for _ in range(round(2 * sweep * fps))]
    for start in (0, 5, len(frames) // 2):
        views = [view for own in frames[start : start + len(frames) // 2] for view in own]
        for shrink in {view.shrink for own in frames for view in own}:
            is_seen = np.zeros(size[::-1], bool)
            for left, top, right, bottom in (v.window for v in views if v.shrink == shrink):
                is_seen[top:bottom, left:right] = True
            assert is_seen.all()


def test_near_tracks_share_a_window_and_those_outside_the_picture_get_none():
    motions = at((900, 500), (950, 540), (930, 470), (5, 1075), (-300, 50))
    first, second = Looks(HD, FITTED, 0.5).choose(motions, 0.001)
    assert first.window == pytest.approx((829, 409, 1021, 601), abs=1)
    assert second.window == (0, 888, 192, 1080)


@pytest.mark.parametrize("count", [1, 10, 40, 300, 1000])
def test_windows_show_every_track_and_never_cost_more_than_a_whole_scan(count):
    centres = np.random.default_rng(count).uniform(0, HD, (count, 2))
    views = Looks(HD, FITTED, 0.5).choose(at(*centres), 0.05)
    assert (views is None) == (count >= 300)
    if views is not None:
        windows = np.array([view.window for view in views])
        is_inside = (centres[:, None] >= windows[:, :2]) & (centres[:, None] < windows[:, 2:])
        assert is_inside.all(-1).any(1).all()
        assert count_pixels(views) < whole_scan(HD)


def test_a_flock_that_would_use_up_a_windows_queries_is_tracked_whole():
    flock = [square(200 + 18 * (n % 5), 200 + 18 * (n // 5), 8) for n in range(25)]
    results = list(detector().track([scene(640, 512, flock)] * 4))
    assert sorted(results[-1].track_id) == list(range(1, 26))


def test_the_size_may_change_on_the_way():
    pictures = [scene(*size, [square(50, 50)]) for size in [(640, 512)] * 3 + [(100, 80)] * 3]
    assert [result.track_id.tolist() for result in detector().track(pictures)] == [[1]] * 6


def test_other_classes_are_followed_but_not_reported():
    red, green = scene(200, 200, [square(9, 9)]), scene(200, 200, green=[square(9, 9)])
    results = list(detector().track([green] * 5 + [red] * 15, classes=["RED"], fps=10))
    events = [(r.frame, e.event, e.detection.label) for r in results for e in r.events]
    ((first, *event),) = events
    assert event == ["confirmed", "red"]
    assert [len(result.detections) for result in results] == [0] * first + [1] * (20 - first)


def test_a_tracker_takes_ones_own_frames_and_times():
    tracker, picture = Tracker(detector()), scene(200, 200, [square(9, 9)])
    result = [tracker.update(picture, 1e9 + seconds) for seconds in (0, 0.03, 0.2, 0.5)][-1]
    assert (result.frame, result.source, result.detections[0].confirmed) == (3, None, True)
    assert result.to_supervision().tracker_id.tolist() == [1]
    assert result.plot(picture).size == (200, 200)
    for seconds in (1e9, float("nan"), float("inf")):
        with pytest.raises(InputError, match="above the last one's"):
            tracker.update(picture, seconds)
    with pytest.raises(InputError, match="one picture"):
        tracker.update([picture, picture], 2e9)


@pytest.mark.parametrize(
    "option",
    [{"sweep": -1}, {"sweep": np.nan}, {"fps": 0}, {"duration": 0}, {"reconnect": -1}],
)
def test_bad_options_are_refused(option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} must be"):
        next(detector().track([scene(64, 64)], **option))


def test_memory_is_flat_while_objects_come_and_go():
    tracker, sizes = Tracker(detector()), []
    for turn in range(8):
        for number in range(10):
            boxes = [square(5 + turn * 4, 5)] if number < 4 else []
            tracker.update(scene(64, 64, boxes), 5 * turn + number / 2)
        tracker._detector.runner.shapes.clear()
        sizes.append(len(pickle.dumps(tracker)))
    assert len(set(sizes[1:])) == 1


def clouds(contrast):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(700, 900)), 6)
    return (128 + contrast * noise / noise.std()).clip(0, 255).astype(np.uint8)


def shift_between(first, second):
    camera = CameraMotion()
    frames = [ImageFrame(Image.fromarray(pixels).convert("RGB")) for pixels in (first, second)]
    return [camera.shift(frame) for frame in frames][-1]


@pytest.mark.parametrize(("x", "y"), [(0, 0), (2, -1), (-17, 40), (100, 7)])
def test_the_cameras_shift_is_measured(x, y):
    sky = clouds(20)
    shift = shift_between(sky[100:612, 100:740], sky[100 - y : 612 - y, 100 - x : 740 - x])
    assert shift == pytest.approx([x, y], abs=1)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_like_edge_far_away_is_not_taken_for_the_cameras_motion(axis):
    first, second = np.zeros((2, 600, 600), np.uint8)
    first[:200], second[:400] = 150, 150
    pair = (np.moveaxis(pixels, 0, axis) for pixels in (first, second))
    assert shift_between(*pair).tolist() == [0, 0]


@pytest.mark.parametrize("contrast", [0, 20], ids=["blank", "clouds"])
def test_a_bird_or_a_cut_is_not_taken_for_the_cameras_motion(contrast):
    first, second = clouds(contrast), clouds(contrast)
    first[100:112, 100:112] = second[100:112, 130:142] = 0
    assert shift_between(first, second) == pytest.approx([0, 0], abs=0.2)
    assert shift_between(first, second[::-1].copy()).tolist() == [0, 0]
