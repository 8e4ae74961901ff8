import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.splits import DataSet
from uavkernels.data.tiling import TileGrid
from uavkernels.metrics.scores import score
from uavkernels.models import Detector

from ..data.test_formats import FIRST_FILES, append
from ..data.writers import write_set
from ..helpers import LEAN_RUN, as_assignments


def as_json(run, *arguments):
    return json.loads(run(*arguments, "--json")[1].out)


@pytest.mark.parametrize(
    ("layout", "splits", "protocol", "written"),
    [
        ("visdrone", ["train", "val"], "visdrone", "visdrone-submission"),
        ("dota", ["train", "val"], "dota", "dota-submission"),
        ("dut", ["val"], "coco", "coco-results.json"),
    ],
)
def test_a_set_is_trained_on_and_scored_as_it_is(run, tmp_path, layout, splits, protocol, written):
    data, out = write_set(tmp_path / "set", layout, splits), tmp_path / "run"
    options = as_assignments(LEAN_RUN)
    assert run("train", data, "--model=hsf-detr-nano", "--epochs=1", "--out", out, *options)[0] == 0
    assert (out / "division.json").exists() == (len(splits) == 1)
    weights, out = shutil.copy(out / "best.safetensors", tmp_path), tmp_path / "scored"
    scores = as_json(run, "evaluate", data, "--weights", weights, "--out", out)
    assert (scores["protocol"], scores["images"]) == (protocol, 1 if len(splits) == 1 else 3)
    assert json.loads((out / "scores.json").read_text()) == scores
    for plot in ("precision-recall.png", "confusion.png"):
        assert Image.open(out / plot).width > 400
    again = as_json(run, "evaluate", data, "--detections", out / written, "--protocol", "aitod")
    assert (again["protocol"], again["images"]) == ("aitod", scores["images"])
    run("evaluate", data, "--weights", weights, "--out", out, "--split", "val")
    assert as_json(run, "evaluate", data, "--detections", out / written)["images"] == 3


@pytest.mark.usefixtures("blank_plots")
def test_dota_trains_in_the_papers_tiles_and_predicts_at_their_scale(run, tmp_path):
    data, out = write_set(tmp_path / "set", "dota"), tmp_path / "run"
    options = as_assignments(LEAN_RUN | {"tiled": False})
    assert run("train", data, "--model=hsf-detr-nano", "--epochs=1", "--out", out, *options)[0] == 0
    inference = Detector.load(out / "best.safetensors").inference
    assert (inference.tiled, inference.scale, inference.tile_overlap) == (
        True,
        64 / 1024,
        200 / 1024,
    )


def test_the_truth_scores_one_through_tiling_and_merging(tmp_path):
    split = DataSet(write_set(tmp_path, "dota")).read("val")
    grid, merged = TileGrid((96, 160), (40, 40), 0.2), []
    for boxes, labels in map(split.objects, range(len(split))):
        views = [(boxes - np.tile(origin, 2)).clip(0, 40) for origin in grid.origins]
        tiles = [
            DetectionArrays(v, np.ones(len(v)), labels).take((v[:, 2:] > v[:, :2]).all(1))
            for v in views
        ]
        merged.append(grid.merge(tiles))
    assert score(split, merged).ap == pytest.approx(1)


def test_check_data_counts_and_lists_every_kind_of_fault(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_set(Path("set"), "visdrone")
    append(data / FIRST_FILES["visdrone"], "5,5,9,0,1,4,0,0\n150,5,20,9,1,4,0,0\n1,1,9,9,0,0,0,0\n")
    train, val = (sorted(data.glob(f"*{split}/images/*")) for split in ("train", "val"))
    shutil.copy(train[0], val[0])
    val[1].write_bytes(val[1].read_bytes()[:300])
    report = as_json(run, "check-data", data)
    counts = [report[key] for key in ("images", "boxes", "dropped", "clipped", "ignored")]
    assert counts == [6, 9, 1, 1, 1]
    assert report["identical_images"] == [[str(train[0]), str(val[0])]]
    assert list(report["splits"]["val"]["sizes"].values()) == [0, 1, 2, 1, 0]
    assert not Path("runs").exists()

    status, printed = run("check-data", data)
    assert status == 1
    for line in ("é1.txt, line 3: has no area", "line 4: crosses", str(val[1]), "sample: runs"):
        assert line in printed.out
    assert Image.open("runs/check-data/sample.boxes.jpg").width > 600
    assert str(val[1]) in run("train", data)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either weights or detections"),
        (["--weights", "a", "--detections", "b"], "either weights or detections"),
        (["--detections", "a.json", "--protocol", "voc"], "protocol must be one of"),
        (["--detections", "a.json", "--format", "csv"], "format must be one of"),
        (["--detections", "a.json"], "a.json: there is no such file"),
    ],
)
def test_evaluate_refuses_bad_arguments(run, dataset, arguments, message):
    assert message in run("evaluate", dataset, *arguments)[0]
