import json

import numpy as np
import pytest

from uavkernels.data.splits import DataSet
from uavkernels.data.survey import survey
from uavkernels.errors import DataWarning, InputError
from uavkernels.models import Detector, evaluate
from uavkernels.models.training.ordering import ImageOrder

from ..data.ground_sets import grid, lattice, painted, polygons, write_labels, write_raster
from ..helpers import train_tiny

pytestmark = pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
BOXES = lattice(stop=128, pitch=24, side=12)


@pytest.fixture
def labels(tmp_path):
    write_raster(tmp_path / "set/ortho.tif", painted(BOXES, 128))
    features = polygons(BOXES, crs="EPSG:4326", label="tree")
    return write_labels(tmp_path / "set/trees.geojson", features, None)


def test_geojson_goes_through_checking_training_and_scoring(labels, tmp_path, blank_plots):
    assert survey(labels).draw_sample().size == (1280, 640)
    run = train_tiny(labels, epochs=2, bands=(3, 2, 1))
    detector = Detector.load(run.weights, runner="torch")
    assert detector.class_names == ["tree"]
    assert detector.inference.ground_resolution == pytest.approx(0.1, 1e-3)
    assert (detector.inference.tiled, detector.inference.bands) == (True, (3, 2, 1))
    assert json.loads(run.weights.with_name("division.json").read_text())["format_version"] == 1
    assert train_tiny(labels, epochs=2, resume=True).scores == run.scores

    scores = evaluate(labels, detector, out=tmp_path / "scores", errors=1)
    assert (scores.protocol, scores.split) == ("raster", "held-out")
    assert 0 < scores.classes[0].objects == run.scores.classes[0].objects < len(BOXES) / 3
    assert scores.ap == pytest.approx(run.scores.ap, abs=1e-3)
    saved = evaluate(labels, detections=tmp_path / "scores/coco-results.json")
    assert (saved.split, saved.ap50) == ("held-out", pytest.approx(scores.ap50))

    finer = painted(2 * BOXES, 256)
    write_raster(tmp_path / "finer/ortho.tif", finer, grid(0.05))
    write_labels(tmp_path / "finer/a.geojson", polygons(BOXES, label="tree"))
    with pytest.warns(DataWarning, match="resampled to the model's 0.1 m"):
        assert evaluate(tmp_path / "finer", detector).classes[0].objects == len(BOXES)


def test_saved_detections_are_in_the_rasters_own_pixels(labels):
    rows = [{"label": "tree", "score": 0.05, "box": box} for box in BOXES.tolist()]
    line = {"source": str(labels.with_name("ortho.tif")), "frame": 0, "width": 128, "height": 128}
    file = labels.with_name("detections.jsonl")
    file.write_text(json.dumps(line | {"detections": rows}))
    write_labels(labels, polygons(BOXES[np.isin(BOXES[:, 0], (80, 104))], label="tree"))
    write_labels(labels.with_name("labelled-area.geojson"), polygons([(76, 0, 128, 128)]))
    assert evaluate(labels, detections=file).ap == 1


def test_windows_come_up_by_their_area(tmp_path):
    write_raster(tmp_path / "a.tif", painted(BOXES, 1024))
    write_raster(tmp_path / "b.tif", painted(BOXES, 128), grid(shift=(500, 0)))
    write_labels(tmp_path / "a.geojson", polygons(BOXES[:1]))
    write_labels(tmp_path / "labelled-area.geojson", polygons([(0, 0, 6000, 1024)]))
    order = ImageOrder(DataSet(tmp_path).for_training(0)[0], seed=0, balanced=False)
    random = np.random.default_rng(0)
    images = [order.views(place, 1, random)[0].image for place in range(order.views_per_epoch)]
    assert sorted(images) == [0, 0, 0, 0, 1]


def test_rasters_are_never_stretched_or_taken_as_their_own_background(labels):
    with pytest.raises(InputError, match="tiled cannot be false"):
        train_tiny(labels, tiled=False)
    with pytest.raises(InputError, match="given as a background"):
        train_tiny(labels, backgrounds=labels.with_name("ortho.tif"))
