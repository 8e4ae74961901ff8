import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.tiling import TileGrid


def through_tiles(boxes, scene, tile, overlap=0.25):
    """Merges what a perfect model would report in each tile."""
    grid, boxes = TileGrid(scene, tile, overlap), np.array(boxes, dtype=float)
    per_tile = []
    for origin in grid.origins:
        seen = (boxes - np.tile(origin, 2)).clip(0, np.tile(tile[::-1], 2))
        seen = seen[(seen[:, 2:] > seen[:, :2]).all(1)]
        per_tile.append(DetectionArrays(seen, np.full(len(seen), 0.9), np.zeros(len(seen), int)))
    return sorted(grid.merge(per_tile).boxes.round(6).tolist())


def test_a_seam_a_nested_pair_and_two_touching_cars():
    across_seam, outer, inner = [60, 10, 130, 30], [70, 50, 110, 95], [80, 60, 92, 72]
    cars = [[76, 120, 88, 140], [88, 120, 100, 140]]
    boxes = [across_seam, outer, inner, *cars]
    assert through_tiles(boxes, (175, 175), (100, 100)) == sorted(boxes)


@settings(max_examples=300)
@given(data=st.data(), scene=st.tuples(st.integers(8, 500), st.integers(8, 500)))
def test_one_object_of_any_size_comes_back_once(data, scene):
    y, x = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in scene
    )
    box = [x[0], y[0], x[1], y[1]]
    np.testing.assert_allclose(through_tiles([box], scene, (96, 128)), [box], atol=2)


@given(st.integers(1, 2000), st.integers(64, 300), st.sampled_from([0, 0.25, 0.75]))
def test_tiles_cover_the_scene_with_the_overlap(length, side, overlap):
    starts = TileGrid((1, length), (64, side), overlap).origins[:, 0]
    assert (starts[0], starts[-1]) == (0, max(0, length - side))
    assert (np.diff(starts) <= np.ceil(side * (1 - overlap))).all()


def test_classes_are_never_merged():
    grid = TileGrid((100, 150), (100, 100), 0.25)
    box = np.array([[60.0, 10, 80, 30]])
    per_tile = [
        DetectionArrays(box - [x, 0, x, 0], np.ones(1), np.array([label]))
        for label, x in enumerate((0, 50))
    ]
    assert sorted(grid.merge(per_tile).labels) == [0, 1]


@pytest.mark.parametrize("tile", [96, 128, 200])
@pytest.mark.parametrize("seed", range(4))
def test_ships_moored_at_a_slant_whose_boxes_overlap_each_come_back_once(seed, tile):
    random = np.random.default_rng(seed)
    corners = np.vstack(
        [start + 6 * np.arange(25)[:, None] for start in random.integers(0, 200, (4, 2))]
    )
    boxes = np.hstack([corners, corners + random.integers(36, 44, corners.shape)]).tolist()
    found = np.array(through_tiles(boxes, (400, 400), (tile, tile)))
    assert len(found) == len(boxes)
    assert np.abs(found[:, None] - boxes).max(-1).min(0).max() < 3
