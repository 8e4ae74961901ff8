"""Training on several data sets, on loose boxes and on footage without objects."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.sharing import alone
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import digest
from uavkernels.models import Detector, train
from uavkernels.models.training.sets import Sets, read_sets

from ..helpers import LEAN_RUN, editing, write_clip

OBJECT = [30, 20, 12, 8]


def write_set(folder, names, shade, splits=("train", "val"), count=3, slack=0):
    """Grey images with one dark object each. Their classes take turns, and have ids from 1."""
    (folder / "annotations").mkdir(parents=True)
    for number, split in enumerate(splits):
        (folder / split).mkdir()
        images, objects = [], []
        for n in range(count):
            pixels = np.full((64, 96, 3), 150 + 10 * number + n, np.uint8)
            pixels[20:28, 30:42] = shade
            Image.fromarray(pixels).save(folder / split / f"{n}.png")
            images.append({"id": n, "file_name": f"{n}.png", "width": 96, "height": 64})
            box = (np.array(OBJECT) + slack * np.array([-1, -1, 2, 2])).tolist()
            objects.append({"id": n, "image_id": n, "category_id": 1 + n % len(names), "bbox": box})
        categories = [{"id": 1 + n, "name": name} for n, name in enumerate(names)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return folder


def read(*data, **options):
    return read_sets(Sets(data, **options), None, 0, (), alone)


def names_by_image(split):
    return [[split.classes[k].name for k in split.objects(n)[1]] for n in range(len(split))]


@pytest.fixture
def first(tmp_path):
    return write_set(tmp_path / "first", ["drone", "bird"], 0)


def test_classes_are_joined_by_name_and_not_by_id(first, tmp_path):
    second = write_set(tmp_path / "second", ["kite", "Drone", "UAV"], 10)
    joined = read(first, second, class_map={"uav": "drone"})
    assert joined.training.classes == ((1, "drone"), (2, "bird"), (3, "kite"))
    for split in (joined.training, joined.validation):
        names = ["drone", "bird", "drone", "kite", "drone", "drone"]
        assert names_by_image(split) == [[name] for name in names]
        assert [Path(path).parts[-3] for path in split.paths] == ["first"] * 3 + ["second"] * 3
    assert set(joined.also_trained_on) == set(map(digest, joined.training.paths))


def test_only_the_set_without_a_val_split_is_divided(first, tmp_path):
    second = write_set(tmp_path / "second", ["drone"], 10, splits=["train"], count=5)
    with pytest.warns(DataWarning, match="1 of its 5 images are held out"):
        joined = read(first, second)
    assert (len(joined.training), len(joined.validation)) == (3 + 4, 3 + 1)
    digests = list(map(digest, joined.training.paths))
    assert set(joined.also_trained_on) == set(digests[:3])
    assert set(joined.division.trained_on) == set(digests[3:])


def test_one_sets_val_images_in_anothers_train_split_are_reported(first, tmp_path):
    second = write_set(tmp_path / "second", ["drone"], 10)
    shutil.copy(first / "val" / "0.png", second / "train" / "1.png")
    with pytest.warns(DataWarning, match="1 images of .*first.* are training images of another"):
        read(first, second)


def test_a_val_image_that_is_given_as_a_background_is_reported(first):
    file = first / "annotations" / "instances_val.json"
    content = json.loads(file.read_text())
    file.write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))
    with pytest.warns(DataWarning, match="1 images of .*first.* or backgrounds"):
        read(first, backgrounds=[first / "val" / "0.png"])


def test_only_the_loose_sets_boxes_are_tightened(tmp_path):
    tight, loose = (write_set(tmp_path / str(n), ["drone"], n, slack=7) for n in range(2))
    joined = read(tight, loose, loose=[loose])
    for split in (joined.training, joined.validation):
        assert split.boxes.tolist() == [[23, 13, 49, 35]] * 3 + [[30, 20, 42, 28]] * 3


def test_an_object_whose_edges_are_not_found_is_not_taught(tmp_path):
    data = write_set(tmp_path / "set", ["drone"], 0, slack=7)
    Image.new("RGB", (96, 64), "grey").save(data / "train" / "1.png")
    with pytest.warns(DataWarning, match="1 of 3 objects"):
        assert read(data, loose=[data]).training.crowd.tolist() == [False, True, False]
    Image.new("RGB", (96, 64), "white").save(data / "train" / "2.png")
    with pytest.raises(InputError, match="2 of its 3 objects don't stand out"):
        read(data, loose=[data])


def test_a_large_object_whose_edges_are_not_found_loses_the_usual_slack(tmp_path):
    data = write_set(tmp_path / "set", ["drone"], 0, slack=7)
    Image.new("RGB", (96, 64), "grey").save(data / "train" / "1.png")
    with editing(data, "train") as content:
        content["annotations"][1]["bbox"] = [10, 10, 50, 40]
    training = read(data, loose=[data]).training
    assert (training.boxes[1].tolist(), training.crowd.any()) == ([17, 17, 53, 43], False)


def test_backgrounds_give_each_picture_and_a_videos_frame_for_each_second(first, tmp_path):
    (tmp_path / "empty").mkdir()
    write_clip(tmp_path / "empty" / "clip.mp4", 55)
    Image.new("RGB", (80, 70)).save(tmp_path / "empty" / "photo.jpg")
    joined = read(first, backgrounds=[tmp_path / "empty", tmp_path / "empty" / "*.jpg"])
    training = joined.training
    assert names_by_image(training)[3:] == [[]] * 4
    assert [image.size for image in training.images()] == list(map(tuple, training.sizes))
    assert len(joined.validation) == 3
    del joined
    assert [Path(path).exists() for path in training.paths[3:]] == [False, False, False, True]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "at least one data set"),
        (["first", "first/../first"], {}, "given twice"),
        (["first"], {"loose": [Path("other")]}, "other is called loose, but is not among"),
        (["first"], {"class_map": {"uav": "drone"}}, "no data set has a class 'uav'"),
        (["first"], {"backgrounds": [Path("nowhere")]}, "nowhere: there is no such"),
        (["first"], {"backgrounds": [Path("first/val")]}, "0.png is given as a background, but"),
    ],
)
def test_mistakes_are_named(first, monkeypatch, data, options, message):
    monkeypatch.chdir(first.parent)
    with pytest.raises(InputError, match=message):
        read(*map(Path, data), **options)


@pytest.mark.usefixtures("blank_plots")
def test_a_run_takes_them_all(first, tmp_path):
    second = write_set(tmp_path / "second", ["UAV"], 10, slack=5)
    result = train(
        [first, str(second)],
        "hsf-detr-nano",
        tmp_path / "run",
        epochs=1,
        class_map={"UAV": "drone"},
        loose=second,
        backgrounds=write_clip(tmp_path / "clip.mp4", 3),
        **LEAN_RUN | {"batch_size": 4, "paste": 2, "threshold": 0.25},
    )
    detector = Detector.load(result.weights)
    assert (detector.class_names, detector.inference.threshold) == (["drone", "bird"], 0.25)
    assert detector.inference.any_size
    assert (result.steps, result.scores.images) == (2, 6)


def test_mining_is_refused_where_no_crop_would_use_it(first, tmp_path):
    with pytest.raises(InputError, match="needs tiled=true"):
        train(first, "hsf-detr-nano", tmp_path / "run", tiled=False, mining_rounds=1)
