import json
import os

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.splits import DataSet

from ..data.ground_sets import lattice, painted, polygons, write_labels, write_raster
from ..data.writers import WRITERS, save, save_rows, write_set


def objects_by_image(*splits):
    """Returns each image's class names and boxes, by the file that holds its pixels."""
    return {
        os.path.realpath(split.paths[index]): sorted(
            (split.classes[label].name, box.round(3).tolist())
            for box, label in zip(*split.objects(index), strict=True)
        )
        for split in splits
        for index in range(len(split))
    }


@pytest.mark.parametrize("layout", WRITERS)
def test_shares_deal_every_image_once_with_its_labels(run, tmp_path, layout):
    old = DataSet(write_set(tmp_path / "old", layout))
    assert run("resplit", old.path, "--shares", "1,1", "--out", tmp_path / "new")[0] == 0
    splits = [DataSet(tmp_path / "new").read(name) for name in ("train", "val")]
    assert list(map(len, splits)) == [3, 3]
    assert objects_by_image(*splits) == objects_by_image(old.read("train"), old.read("val"))


def test_det_flys_shares_round_as_its_paper_and_follow_the_seed(run, tmp_path):
    old = write_set(tmp_path / "Det-Fly", "dut", splits=["a", "bb", "ccc", "dddd", "eeeee"])

    def dealt(seed, name):
        _, printed = run("resplit", old, "--shares=7,1,2", "--seed", seed, "--out", tmp_path / name)
        assert "10 in train, 1 in val, 4 in test" in " ".join(printed.out.split())
        return sorted(file.name for file in (tmp_path / name / "test").iterdir())

    assert dealt(0, "first") == dealt(0, "again") != dealt(1, "other")


def test_uavswarms_test_split_becomes_val_and_all_of_train_is_kept(run, tmp_path):
    old = DataSet(write_set(tmp_path / "UAVSwarm", "mot", splits=["train", "test"]))
    assert run("resplit", old.path, "--val", "test", "--out", tmp_path / "new")[0] == 0
    new = DataSet(tmp_path / "new")
    training, validation, division = new.for_training(seed=0)
    assert (division, new.find("test")) == (None, None)
    assert objects_by_image(training) == objects_by_image(old.read("train"))
    assert objects_by_image(validation) == objects_by_image(old.read("test"))


@pytest.mark.parametrize(
    ("own", "val", "expected"),
    [
        (["trainval", "test"], "val", {"train": "trainval", "test": "test"}),
        (["trainval", "test"], "test", {"train": "trainval", "val": "test"}),
        (["test"], "val", {"test": "test"}),
    ],
)
def test_no_split_is_lost_or_trained_on_for_its_name(run, tmp_path, own, val, expected):
    old = DataSet(write_set(tmp_path / "old", "coco", splits=own))
    assert run("resplit", old.path, "--val", val, "--out", tmp_path / "new")[0] == 0
    new = DataSet(tmp_path / "new")
    assert {name: objects_by_image(new.read(name)) for name in new.parts} == {
        name: objects_by_image(old.read(source)) for name, source in expected.items()
    }


def test_an_image_of_two_splits_is_only_held_out(run, tmp_path):
    write_set(old := tmp_path / "old", "yolo")
    train, val = (sorted(DataSet(old).read(name).paths) for name in ("train", "val"))
    save(old / "train.txt", "\n".join([*train, val[0]]))
    save(old / "val.txt", "\n".join(val))
    names = [category.name for category in DataSet(old).read("val").classes]
    save(old / "data.yaml", f"train: train.txt\nval: val.txt\nnames: {names}")
    assert len(DataSet(old / "data.yaml").read("train")) == len(train) + 1
    assert run("resplit", old / "data.yaml", "--out", tmp_path / "new")[0] == 0
    assert sorted(objects_by_image(DataSet(tmp_path / "new").read("train"))) == train


def test_a_split_that_is_left_out_is_named(run, tmp_path):
    old = write_set(tmp_path / "old", "coco", splits=["train", "val", "test"])
    _, printed = run("resplit", old, "--val=test", "--out", tmp_path / "new")
    assert "left out 3 images of the split val" in printed.err


@pytest.mark.parametrize("options", [[], ["--shares=1,1"], ["--tile=256", "--overlap=0"]])
def test_rasters_are_refused(run, tmp_path, options):
    write_raster(tmp_path / "old" / "a.tif", painted(boxes := lattice()))
    write_labels(tmp_path / "old" / "a.geojson", polygons(boxes))
    assert "GeoJSON" in run("resplit", tmp_path / "old", *options, "--out", tmp_path / "new")[0]
    assert not (tmp_path / "new").exists()


def test_tiles_hold_the_objects_that_lie_mostly_in_them(run, tmp_path):
    # The tiles start at 0, 80 and 160. The seam at 100 leaves 3/4 of the car and 1/2 of the ship.
    boxes = {"car": (85, 10, 105, 20), "ship": (90, 40, 110, 50)}
    scene = Image.new("RGB", (260, 80), "navy")
    rows = []
    for name, (x0, y0, x1, y1) in boxes.items():
        scene.paste("white", (x0, y0, x1, y1))
        rows.append([x0, y0, x1, y0, x1, y1, x0, y1, name, 1])
    save_rows(tmp_path / "old/train/labelTxt/P1.txt", rows)
    (tmp_path / "old/train/images").mkdir()
    scene.save(tmp_path / "old/train/images/P1.png")

    for version in ("1.5", "1.0"):
        options = f"--format=dota-{version}", "--tile=100", "--overlap=20"
        assert run("resplit", tmp_path / "old", *options, "--out", tmp_path / version)[0] == 0
    difficult = json.loads((tmp_path / "1.0/annotations/instances_train.json").read_text())
    assert [row["iscrowd"] for row in difficult["annotations"]] == [1, 1, 1]
    tiles = DataSet(tmp_path / "1.5").read("train")
    assert list(objects_by_image(tiles).values()) == [
        [("car", [85, 10, 100, 20])],
        [("car", [5, 10, 25, 20]), ("ship", [10, 40, 30, 50])],
    ]
    for index, tile in enumerate(tiles.images()):
        assert tile.size == (100, 100)
        assert all(np.min(tile.crop(box.tolist())) == 255 for box in tiles.objects(index)[0])


@pytest.mark.parametrize("options", [[], ["--tile=192", "--overlap=0"]])
def test_ignored_regions_stay_ignored(run, tmp_path, options):
    old = write_set(tmp_path / "old", "visdrone")
    file = min(old.glob("*train/annotations/*"))
    save(file, file.read_text() + "40,40,10,20,0,0,0,0\n")
    assert run("resplit", old, *options, "--out", tmp_path / "new")[0] == 0
    training, validation, _ = DataSet(tmp_path / "new").for_training(seed=0)
    assert training.regions.boxes.tolist() == [[40, 40, 50, 60]]
    assert training.classes == validation.classes == DataSet(old).read("train").classes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shares=1"], "two or three numbers"),
        (["--shares=1,0"], "two or three numbers"),
        (["--shares=0.8,0.2"], "whole numbers"),
        (["--shares=7,1,2"], "6 images, too few"),
        (["--shares=1,1", "--val=test"], "not both"),
        (["--val=test"], "no test split"),
        (["--tile=64"], "overlap must be"),
    ],
)
def test_bad_options_write_nothing(run, tmp_path, options, message):
    old = write_set(tmp_path / "old", "coco")
    assert message in run("resplit", old, *options, "--out", tmp_path / "new")[0]
    assert not (tmp_path / "new").exists()


def test_a_folder_with_files_or_within_the_set_is_refused(run, tmp_path):
    old = write_set(tmp_path / "old", "coco")
    assert "not an empty folder" in run("resplit", old, "--out", tmp_path)[0]
    assert "lies inside" in run("resplit", old, "--out", old / "new")[0]
