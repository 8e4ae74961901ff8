"""An object in several photos is counted once, and its neighbours are not lost."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from uavkernels.data.projections import from_geocentric
from uavkernels.runtime import Detection, Result, Survey
from uavkernels.runtime.geo import overlap

flights = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "survey_counts.py")
)


def photo(north, objects=(), error=0, label="sheep", **changes):
    """Taken so many metres north, by a GPS that states `error` metres more."""
    positions = from_geocentric(flights.on_ground(np.reshape(objects, (-1, 2))))
    pixels = flights.moved(north, 0, **changes).to_pixels(positions)
    found = [Detection(label, 0, 0.9, (x - 9, y - 9, x + 9, y + 9), 0) for x, y in pixels]
    tags = flights.moved(north + error, 0, **changes)
    return Result(f"{north}.jpg", 0, 0, tags.width, tags.height, found, georeference=tags)


def counted(*photos):
    return [len(result.detections) for result in overlap.count_once(photos)]


@pytest.mark.parametrize("error", [-4, -2, 0, 2, 4])
@pytest.mark.parametrize("north", [8.5, 9.5, 10.5, 11.5])
def test_close_neighbours_on_a_border_count_once_each(error, north):
    objects = [(north, 0), (north + 0.4, 0.2), (north, 1)]
    assert sum(counted(photo(0, objects), photo(20, objects, error))) == 3


def test_a_photo_with_no_detections_owns_its_ground():
    assert counted(photo(0, [(2, 0), (18, 0)]), photo(20)) == [1, 0]


def test_objects_in_photos_that_do_not_overlap_stay_apart():
    assert counted(photo(0, [(25, 0)]), photo(53, [(28, 0)])) == [1, 1]


def test_classes_are_not_matched_with_each_other():
    assert counted(photo(0, [(9, 0)]), photo(20, [(11, 0)], label="goat")) == [1, 1]


def test_an_overview_from_high_up_does_not_take_the_ground_of_close_photos():
    assert counted(photo(0, altitude=160), photo(10, [(0, 0), (20, 15)])) == [0, 2]


@pytest.mark.parametrize("step", [0, 4])
def test_photos_at_one_point_or_on_one_line(step):
    objects = [(10, 0), (14, 9)]
    assert sum(counted(*(photo(step * n, objects, error=n % 3) for n in range(8)))) == 2


def test_a_level_view_counts_only_what_is_on_the_ground():
    level = photo(0, [(100, 0), (2000, 0)], pitch=0)
    with pytest.warns(UserWarning, match="0.jpg: no position for boxes above the horizon"):
        assert Survey([level]).counts() == {"sheep": 1}


@pytest.mark.parametrize(("kind", "pitch"), [("pairs", -90), ("herds", -90), ("pairs", -60)])
def test_a_simulated_survey_is_counted_within_three_percent(kind, pitch):
    rng = np.random.default_rng(0)
    objects = flights.scene(kind, (65, 48), rng)
    photos = flights.photograph(objects, 3, 6, rng, pitch)
    assert sum(len(own.detections) for own in photos) > 5 * len(objects)
    assert sum(counted(*photos)) == pytest.approx(len(objects), rel=0.03)


def test_each_photo_is_compared_with_only_a_few():
    cameras = [flights.moved(13 * step, 24 * line) for line, step in np.ndindex(12, 12)]
    assert len(cameras) < len(overlap._neighbours(cameras)) < 3 * len(cameras)
