import json
import shutil
import tracemalloc

import numpy as np
import pytest
import rasterio

from uavkernels.data.boxes import centre
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.division import Division
from uavkernels.data.ground import cutting
from uavkernels.data.ground.detections import to_patches, to_rasters
from uavkernels.data.ground.labelled import around_labels
from uavkernels.data.rasters import open_raster
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError
from uavkernels.metrics.scores import score

from .ground_sets import (
    UTM,
    grid,
    lattice,
    own_places,
    painted,
    places_in,
    polygons,
    write_labels,
    write_raster,
)

pytestmark = pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
CORNERS = np.random.default_rng(0).uniform(0, 480, (150, 2))
CROWDED = np.hstack([CORNERS, CORNERS + 30]).round()  # Many overlap, and cross any border.


@pytest.fixture
def folder(tmp_path):
    write_raster(tmp_path / "set/ortho.tif", own_places())
    write_labels(tmp_path / "set/trees.geojson", polygons(CROWDED))
    return tmp_path / "set"


def boxes_on_rasters(split):
    return np.vstack([own.to_raster(split.objects(i)[0]) for i, own in split.patches.items()])


def seen_in(split):
    """How often training sees each pixel of `own_places`."""
    seen = np.zeros((512, 512), int)
    for x, y in map(places_in, split.images()):
        seen[y, x] += 1
    return seen


def assert_unseen(validation, seen):
    y, x = np.indices(seen.shape) + 0.5
    assert not any(seen[own.area.covers(x, y)].any() for own in validation.patches.values())
    for x0, y0, x1, y1 in boxes_on_rasters(validation).round().astype(int):
        assert not seen[y0:y1, x0:x1].any()


@pytest.mark.parametrize("seed", range(3))
def test_no_pixel_of_held_out_ground_or_objects_is_trained_on(folder, seed):
    training, validation, _ = DataSet(folder).for_training(seed)
    seen = seen_in(training)
    assert_unseen(validation, seen)
    assert 25 <= len(validation.boxes) <= 35
    assert len(training.boxes) > 100
    assert seen.mean() > 0.65
    assert seen.max() == 1
    for x0, y0, x1, y1 in boxes_on_rasters(training).round().astype(int):
        assert seen[y0:y1, x0:x1].mean() >= 0.5


def test_overlapping_rasters_hold_out_the_same_ground(folder):
    write_raster(folder / "part.tif", own_places()[101:, 50:], grid(shift=(5, -10.1)))
    training, validation, _ = DataSet(folder).for_training(0)
    assert len(set(training.paths)) == 2
    seen = seen_in(training)
    for index, patch in validation.patches.items():
        image = np.asarray(validation.read_image(index))[~np.asarray(patch.outside())]
        assert not seen[places_in(image)[::-1]].any()


def test_the_division_is_found_again_from_its_records(folder, tmp_path):
    _, validation, division = DataSet(folder).for_training(1)
    assert DataSet(folder).for_training(1)[2] == division != DataSet(folder).for_training(2)[2]
    division.save(tmp_path)
    assert json.loads((tmp_path / "division.json").read_text())["val"][0].startswith("ortho.tif:")

    moved = shutil.move(folder, tmp_path / "moved")
    with rasterio.open(moved / "ortho.tif", "r+") as raster:
        raster.build_overviews([2])
    scored = DataSet(moved).for_scoring(None, Division.beside(tmp_path / "results.json"))
    assert scored.name == "held-out"
    np.testing.assert_array_equal(boxes_on_rasters(scored), boxes_on_rasters(validation))
    assert len(DataSet(moved).for_scoring("all", division).boxes) == len(CROWDED)


def test_fine_tuning_holds_out_no_ground_that_was_trained_on(folder):
    training, _, division = DataSet(folder).for_training(0)
    validation = DataSet(folder).for_training(5, division.trained_on)[1]
    y, x = np.indices((512, 512)) + 0.5
    assert validation.name == "held-out"
    assert not any(
        seen_in(training)[p.area.covers(x, y)].any() for p in validation.patches.values()
    )


def test_a_perfect_detector_is_perfect_at_every_border_and_seam(folder, monkeypatch):
    monkeypatch.setattr(cutting, "LONGEST_SIDE", 100)
    validation = DataSet(folder).for_training(0)[1]
    assert len(validation) > 3

    def scores(boxes):
        ones = np.ones(len(boxes))
        found = to_patches(validation, [DetectionArrays(boxes, ones, 0 * ones.astype(int))])
        again = to_patches(validation, to_rasters(validation, found))
        assert score(validation, again) == score(validation, found)
        return score(validation, found)

    perfect = scores(CROWDED + 1)
    assert (perfect.precision, perfect.recall) == (1, 1)
    assert scores(np.vstack([CROWDED, lattice(side=3)])).precision < 0.9


def test_two_files_on_one_raster_keep_their_ground_apart(tmp_path):
    write_raster(tmp_path / "ortho.tif", own_places())
    boxes = lattice()
    is_west = boxes[:, 0] < 300
    write_labels(tmp_path / "train.geojson", polygons(boxes[is_west]))
    write_labels(tmp_path / "val.geojson", polygons(boxes[~is_west]))
    training, validation, division = DataSet(tmp_path / "train.geojson").for_training(0)
    assert (len(training.boxes), len(validation.boxes), division) == (96, 48, None)
    assert_unseen(validation, seen_in(training))

    write_labels(tmp_path / "val.geojson", polygons(lattice(2, 512, 80, 4)))
    with pytest.raises(InputError, match="no training objects outside the ground of val"):
        DataSet(tmp_path).for_training(0)


def test_too_few_objects_are_scored_where_they_are_trained(folder):
    write_labels(folder / "trees.geojson", polygons(CROWDED[:1]))
    with pytest.warns(DataWarning, match="too few objects"):
        training, validation, division = DataSet(folder).for_training(0)
    assert (len(training.boxes), len(validation.boxes), division) == (1, 1, None)


def test_ground_between_and_beyond_labelled_plots_is_not_used():
    plot = lattice(0, 400)
    area = around_labels((4000, 3000), np.vstack([plot + 500, plot + 1100, plot + [900, 500] * 2]))
    inside = np.array([[530, 530], [900, 700], [1200, 1200]])
    outside = np.array([[470, 700], [700, 1000], [1200, 1000], [3000, 2000]])
    assert area.covers(*inside.T).all()
    assert not area.covers(*outside.T).any()
    assert around_labels((512, 512), CROWDED).flags.mean() > 0.97


def test_a_stated_area_is_used_whole_but_for_its_holes(folder):
    (outline, hole) = polygons([(0, 0, 512, 400), (200, 200, 300, 300)], kind="Labelled area")
    outline["geometry"]["coordinates"] += hole["geometry"]["coordinates"]
    write_labels(folder / "trees.geojson", [outline, *polygons([(8, 8, 20, 20)])])
    seen = seen_in(DataSet(folder).for_training(0)[0])
    assert seen.sum() == 512 * 400 - 100 * 100
    assert not seen[200:300, 200:300].any()


def test_rasters_of_several_resolutions_are_brought_to_one(tmp_path):
    boxes, coarse = lattice(), grid(0.2, shift=(500, 0))
    write_raster(tmp_path / "fine.tif", painted(boxes))
    write_raster(tmp_path / "coarse.tif", painted(boxes[:36] / 2, 256), coarse)
    write_labels(tmp_path / "a.geojson", polygons(boxes) + polygons(boxes[:36] / 2, coarse))
    with pytest.warns(DataWarning, match=r"coarse\.tif has 0\.2 m per pixel"):
        assert DataSet(tmp_path).for_training(0)[0].resolution == pytest.approx(0.1, 1e-3)
    for resolution, side in ((0.1, 24), (0.3, 8)):
        split = DataSet(tmp_path, resolution=resolution).for_scoring(None)
        np.testing.assert_allclose(split.boxes[:, 2:] - split.boxes[:, :2], side, atol=0.1)
        for index, image in enumerate(split.images()):
            x, y = centre(split.objects(index)[0]).astype(int).T
            assert (np.asarray(image)[y, x] == (255, 0, 0)).all()
    with pytest.raises(InputError, match="times the model's"):
        DataSet(tmp_path, resolution=0.001).for_scoring(None)


def test_deep_rasters_have_the_bands_and_the_stretch_of_prediction(folder, monkeypatch):
    monkeypatch.setattr(cutting, "LONGEST_SIDE", 300)
    values = np.indices((512, 512, 5)).prod(0) // 20 + 100
    path = write_raster(folder / "ortho.tif", values.astype(np.uint16))
    split, whole = DataSet(folder, bands=(5, 2, 3)).for_scoring(None), open_raster(path, (5, 2, 3))
    assert len(split) == 4
    for index, patch in split.patches.items():
        assert split.read_image(index) == whole.read().crop(patch.window)


def test_a_huge_raster_takes_little_memory(tmp_path):
    profile = {"tiled": True, "sparse_ok": True, "compress": "deflate"}
    path, boxes = tmp_path / "ortho.tif", lattice()
    with rasterio.open(
        path, "w", "GTiff", 40000, 30000, 3, UTM, grid(), "uint8", **profile
    ) as file:
        for at in (1024, 25600):
            file.write(np.moveaxis(painted(boxes), -1, 0), window=((at, at + 512),) * 2)
    write_labels(tmp_path / "a.geojson", polygons([*(boxes + 1024), *(boxes + 25600)]))
    tracemalloc.start()
    training, validation, _ = DataSet(tmp_path).for_training(0)
    images = [*training.images(), *validation.images()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20
    assert max(max(image.size) for image in images) < 700
    assert len(training.boxes) > 190
    assert len(validation.boxes) > 40
