"""One rule finds the format and the splits, in every layout."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uavkernels.data.formats.split_names import name_splits
from uavkernels.data.own_files import PREDICTIONS_MARK
from uavkernels.data.splits import DataSet
from uavkernels.data.survey import survey
from uavkernels.errors import DataWarning, InputError

from .small_sets import (
    PER_IMAGE,
    boxes_by_split,
    coco_file,
    each_format,
    image,
    label,
    lefts_of,
    notes_of,
    pair,
)
from .writers import save

pytestmark = pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")

SPELLINGS = [
    ("train", "val", "test"),
    ("Train", "Validation", "Test"),
    ("training", "valid", "testing"),
    ("obj_train_data", "obj_valid_data", "obj_test_data"),
    ("Drones2019-DET-train", "Drones2019-DET-val", "Drones2019-DET-test-dev"),
    ("DroneTrainSet", "DroneValSet", "DroneTestSet"),
    ("train_day", "val_day", "test_day"),
]
FOLDER_NAMES = [("images", "labels"), ("JPEGImages", "Annotations"), ("pics", "boxes"), ("", "")]
# Where the split, the kind of file and the flight stand in a path. With no split there, lists tell.
ORDERS = ["SKF", "KSF", "SFK", "FSK", "FKS", "KFS", "KF", "FK"]


@settings(max_examples=150)
@given(
    format=st.sampled_from([*PER_IMAGE, "coco"]),
    spelling=st.sampled_from(SPELLINGS),
    folders=st.sampled_from(FOLDER_NAMES),
    order=st.sampled_from(ORDERS),
    flights=st.sampled_from([[""], ["north", "south"]]),
    wrapper=st.sampled_from(["", "download", "test"]),
    names_repeat=st.booleans(),
    stale=st.sampled_from(["", "/content/drive/", "C:\\Users\\me\\"]),
    suffix=st.sampled_from([".png", ".JPG"]),
)
def test_a_set_in_any_layout_gives_the_same_boxes_and_splits(
    format, spelling, folders, order, flights, wrapper, names_repeat, stale, suffix
):
    with tempfile.TemporaryDirectory() as data:
        root, expected, left = Path(data, wrapper), {}, 0
        for kind, split in zip(("train", "val", "test"), spelling, strict=True):
            expected[kind], stated = {}, {}
            for flight in flights:
                for number in range(2):
                    left += 8
                    stem = f"frame{number if names_repeat and 'S' in order else left}"
                    images, labels = (
                        Path(*({"S": split, "K": name, "F": flight}[letter] for letter in order))
                        for name in folders
                    )
                    path = image(root / images / f"{stem}{suffix}")
                    expected[kind][path] = [left]
                    stated[f"{stale}{path.relative_to(root)}"] = left
                    if format != "coco":
                        label(format, root / labels / stem, left)
            if format == "coco":
                coco_file(root / "annotations" / f"{split}.json", stated)
            elif "S" not in order:
                save(root / f"{kind}.txt", "\n".join(stated))

        dataset = DataSet(data)
        assert dataset.format == format
        assert {kind: lefts_of(dataset.read(kind)) for kind in expected} == expected
        training, validation, division = dataset.for_training(0)
        assert (lefts_of(training), lefts_of(validation)) == (expected["train"], expected["val"])
        assert (division, dataset.left_out()) == (None, [])


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        (["train_station", "harbour"], [None, None]),
        (["train/test_site", "val/a"], ["train", "val"]),
        (["train/night_test", "val/a"], ["train", "val"]),
        (["train/train", "val/train", "test/obj_train_data"], ["train", "val", "test"]),
        (["trainval/train", "trainval/val", "testset"], ["train", "val", "test"]),
        (["train/a", "train/b"], ["train", "train"]),
        (["train1", "train2", "val2017"], ["train", "train", "val2017"]),
        (["train", "train_backup", "val", "val_old"], ["train", None, "val", None]),
        (["train_station", "test_site", "bridge", "pier"], [None, "test", None, None]),
        (["train_2023", "train_2024"], ["train", "train"]),
        (["contest", "interval", "restraint"], [None, None, None]),
    ],
)
def test_which_names_are_splits(paths, splits):
    assert name_splits([tuple(path.split("/")) for path in paths], "set") == splits


@pytest.mark.parametrize("format", [*PER_IMAGE, "coco"])
def test_flights_are_pooled_and_divided_and_each_can_be_scored(tmp_path, format):
    for left, flight in enumerate(["harbour", "train_station", "field"], start=1):
        if format == "coco":  # Each export numbers its images and classes for itself.
            image(tmp_path / flight / "images" / "default" / "a.png")
            file = tmp_path / flight / "annotations" / "instances_default.json"
            coco_file(file, {"a.png": left}, (left, "car"))
        else:
            pair(format, tmp_path / flight, "a", left)
    training, validation, division = DataSet(tmp_path).for_training(0)
    assert sorted([*training.boxes[:, 0], *validation.boxes[:, 0]]) == pytest.approx([1, 2, 3])
    assert (len(division.val), len({*training.ids, *validation.ids})) == (1, 3)
    assert len({*training.labels, *validation.labels}) == 1
    assert DataSet(tmp_path).for_scoring("field").boxes[:, 0] == pytest.approx([3])


@each_format
def test_flights_beside_a_test_folder_are_trained_on_without_it(tmp_path, format):
    for left, folder in enumerate(["a", "b", "test"], start=1):
        pair(format, tmp_path / folder, "x", left)
    training, validation, _ = DataSet(tmp_path).for_training(0)
    assert sorted([*training.boxes[:, 0], *validation.boxes[:, 0]]) == pytest.approx([1, 2])


@each_format
def test_a_folder_beside_the_splits_is_named_and_not_trained_on(tmp_path, format):
    for left, folder in enumerate(["train", "val", "holdout"], start=1):
        pair(format, tmp_path / folder, "x", left)
    with pytest.warns(DataWarning, match="split other: .*holdout"):
        assert len(DataSet(tmp_path).for_training(0)[0]) == 1


@each_format
def test_val_is_never_trained_on_for_want_of_a_readable_train(tmp_path, format):
    pair(format, tmp_path / "val", "a", 1)
    pair(format, tmp_path / "train", "b", 2)[1].unlink()
    with pytest.raises(InputError, match=r"no usable train split.*b\.png"):
        DataSet(tmp_path).for_training(0)


@pytest.mark.parametrize("lists", [("train", "val"), ("trainval", "val"), ("train", "test")])
def test_an_image_in_two_splits_is_not_trained_on(tmp_path, lists):
    for left, stem in enumerate("abc", start=1):
        pair("voc", tmp_path, stem, left)
    save(tmp_path / f"ImageSets/Main/{lists[0]}.txt", "a\nb\nc")
    save(tmp_path / f"ImageSets/Main/{lists[1]}.txt", "c")
    save(tmp_path / "ImageSets/Main/car_train.txt", "a 1\nb -1")
    with pytest.warns(DataWarning, match="1 images of .* so they are not trained on"):
        training = DataSet(tmp_path).for_training(0)[0]
    assert 3 not in training.boxes[:, 0]


def test_a_val_that_repeats_train_is_replaced_by_a_division(tmp_path):
    for left in range(1, 6):
        pair("yolo", tmp_path, f"{left}", left)
    save(tmp_path / "data.yaml", "train: images\nval: images\nnames: [car]")
    assert [len(split) for split in DataSet(tmp_path).for_training(0)[:2]] == [4, 1]


def test_coco_images_in_trainval_beside_a_folder_of_plots_called_train(tmp_path):
    for left, split in enumerate(["train", "val"], start=1):
        coco_file(tmp_path / "annotations" / f"v2_{split}.json", {f"{left}.png": left})
        image(tmp_path / "trainval" / "images" / f"{left}.PNG")
    image(tmp_path / "runs" / "train" / "results.png")
    assert boxes_by_split(tmp_path) == {"train": [1], "val": [2]}


@pytest.mark.parametrize("given", ["", "obj.data"])
def test_a_darknet_export(tmp_path, given):
    for left, split in enumerate(["Train", "Validation"], start=1):
        folder = f"obj_{split}_data"
        pair("yolo", tmp_path, "a", left, folder, folder)
        save(tmp_path / f"{split}.txt", f"data/{folder}/a.png")
    save(tmp_path / "obj.names", "boat\n")
    keys = "Train = data/Train.txt\nValidation = data/Validation.txt\nnames = data/obj.names"
    save(tmp_path / "obj.data", f"classes = 1\n{keys}\nbackup = backup/")
    assert boxes_by_split(tmp_path / given) == {"train": [1], "val": [2]}
    assert DataSet(tmp_path / given).read("val").classes == ((0, "boat"),)


def test_exports_that_each_call_themselves_train_go_by_their_folders(tmp_path):
    for left, (split, names) in enumerate([("train", "car, bus"), ("val", "bus, car")], start=1):
        pair("yolo", tmp_path / split, "a", left, "images/train", "labels/train")
        save(tmp_path / split / "train.txt", "data/images/train/a.png")
        save(tmp_path / split / "data.yaml", f"path: .\ntrain: train.txt\nnames: [{names}]")
    training, validation, _ = DataSet(tmp_path).for_training(0)
    assert [split.classes[split.labels[0]].name for split in (training, validation)] == [
        "car",
        "bus",
    ]


@pytest.mark.parametrize("way", ["relative", "absolute", "list", "link"])
def test_a_data_yaml_may_name_folders_elsewhere(tmp_path, way):
    project, data = tmp_path / "project", tmp_path / "sets" / "drones"
    for left, split in enumerate(["train", "val"], start=1):
        path, _ = pair("yolo", data, "a", left, f"images/{split}", f"labels/{split}")
        save(project / f"{split}.txt", str(path))
    start = {"relative": "../sets/drones", "absolute": data, "link": "linked"}.get(way)
    if way == "link":
        (project / "linked").symlink_to(data)
    keys = f"path: {start}\ntrain: images/train\nval: images/val"
    keys = "train: train.txt\nval: val.txt" if way == "list" else keys
    save(project / "drones.yaml", f"{keys}\nnames: [car]")
    for data in (project, project / "drones.yaml"):
        assert (boxes_by_split(data), notes_of(data)) == ({"train": [1], "val": [2]}, "")


def test_a_set_reads_the_same_from_inside_its_folder(tmp_path, monkeypatch):
    for left, split in enumerate(["train", "val"], start=1):
        pair("voc", tmp_path, split, left, "JPEGImages", "Annotations")
        save(tmp_path / "ImageSets" / "Main" / f"{split}.txt", split)
    for folder, data in [("", "."), ("ImageSets", ".."), ("ImageSets/Main", "train.txt")]:
        monkeypatch.chdir(tmp_path / folder)
        assert boxes_by_split(data) == {"train": [1], "val": [2]}


def test_what_we_wrote_into_a_set_is_no_part_of_it(tmp_path):
    pair("yolo", tmp_path, "a", 1, "", "")
    plots = {
        "curves": "metrics.jsonl",
        "confusion": "scores.json",
        "precision-recall": "scores.json",
        "candidates": "candidates.csv",
    }
    for folder in (tmp_path, tmp_path / "runs" / "train"):
        for plot, companion in plots.items():
            image(folder / f"{plot}.png")
            save(folder / companion, "{}")
    assert (survey(tmp_path).report()["images"], notes_of(tmp_path)) == (1, "")

    pair("yolo", tmp_path / "out" / "yolo", "a", 2)
    save(tmp_path / "out" / "yolo" / PREDICTIONS_MARK, "")
    label("visdrone", tmp_path / "out" / "visdrone-submission" / "a", 3)
    assert boxes_by_split(tmp_path) == {"all": [1]}
    assert boxes_by_split(tmp_path / "out" / "yolo") == {"all": [2]}


def test_file_names_that_are_not_utf_8_are_divided_and_saved(tmp_path):
    for left in range(1, 4):
        pair("voc", tmp_path / "set", os.fsdecode(b"caf\xe9%d" % left), left)
    division = DataSet(tmp_path / "set").for_training(0)[2]
    division.save(tmp_path)
    assert division.beside(tmp_path / "results.json") == division


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("GT/M0101_gt_whole.txt", "1,1,10,10,8,8,1,1,1", "does not read, UAVDT"),
        ("IR_label.json", '{"exist": [1], "gt_rect": [[1, 1, 8, 8]]}', "does not read, Anti-UAV"),
        ("a.json", '{"version": "5", "flags": {}, "shapes": []}', "does not read, LabelMe"),
        ("a.json", '[{"annotations": [{"type": "rectanglelabels"}]}]', "Label Studio's own JSON"),
        ("a.json", '[{"annotations": [{"coordinates": {"x": 1}}]}]', "does not read, Create ML"),
        ("a.xml", "<annotations>\n <version>1.1</version>", "does not read, CVAT's own XML"),
        ("clip.txt", "1,1,10,10,8,8,1,1,1", "does not read, MOT rows outside"),
        ("a.txt", "car 0.5 0.5 0.1 0.1", r"a\.txt begins with 'car 0\.5"),
        ("b.txt", "0 0.5 0.5 0.1 0.1", r"no label file has the name of an image.*b\.txt"),
    ],
)
def test_a_refusal_says_what_the_folder_holds(tmp_path, name, content, message):
    image(tmp_path / "a.png")
    save(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        DataSet(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.json", '{"categories": [{"id": 0, "name": "car"}], "info": {}}'),
        ("manifest.json", '{"images": ["a.png"]}'),
        ("val.json", '{"images": [{"id": 1, "file_name": "a.png"}], "annotations": []}'),
        ("anchors.txt", "10,13,16,30,33,23,30,61"),
        ("calibration.txt", "1.5 0 0.5 0 1"),
        ("test.txt", "things to try tomorrow"),
    ],
)
@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_other_files_beside_a_set_do_not_change_how_it_is_read(tmp_path, format, name, content):
    for left, stem in enumerate("ab", start=1):
        pair(format, tmp_path, stem, left)
    save(tmp_path / name, content)
    assert boxes_by_split(tmp_path) == {"all": [1, 2]}


def test_a_conversion_to_yolo_gives_way_to_its_original_only_if_that_has_every_image(tmp_path):
    pair("visdrone", tmp_path, "a", 1, labels="annotations")
    label("yolo", tmp_path / "labels" / "a", 2)
    assert boxes_by_split(tmp_path) == {"all": [1]}
    pair("yolo", tmp_path, "b", 3)
    with pytest.raises(InputError, match="choose with --format"):
        DataSet(tmp_path)


@pytest.mark.parametrize(
    "way", ["coco and folders", "coco and lists", "mot", "mot and lists", "yaml", "yaml and list"]
)
def test_splits_are_found_where_the_labels_own_file_names_none(tmp_path, way):
    lefts = {"train": 1, "val": 2, "test": 3}
    for split, left in lefts.items():
        folder = "all" if "list" in way else split
        if way.startswith("mot"):
            sequence = tmp_path / (f"clip{left}" if "list" in way else split)
            image(sequence / "img1" / "1.png")
            save(sequence / "gt" / "gt.txt", f"1,1,{left},12,16,24,1,1,1")
            save(tmp_path / "seqmaps" / f"{split}.txt", f"name\nclip{left}")
            continue
        image(tmp_path / "images" / folder / f"{left}.png")
        if way.startswith("yaml"):
            label("yolo", tmp_path / "labels" / folder / str(left), left)
        if "list" in way:
            save(tmp_path / f"{split}_files.txt", f"{left}.png")
    if way.startswith("coco"):
        coco_file(tmp_path / "labels.json", {f"{left}.png": left for left in lefts.values()})
    if way.startswith("yaml"):
        place = "train_files.txt" if "list" in way else "images"
        save(tmp_path / "data.yaml", f"train: {place}\nnames: [car]")
    assert boxes_by_split(tmp_path) == {split: [left] for split, left in lefts.items()}


def test_a_root_that_is_called_test_does_not_make_its_unlisted_images_a_test_split(tmp_path):
    for left, stem in enumerate("abc", start=1):
        pair("voc", tmp_path / "my_test", stem, left)
    save(tmp_path / "my_test" / "ImageSets" / "Main" / "Test.txt", "c")
    assert boxes_by_split(tmp_path / "my_test") == {"other": [1, 2], "test": [3]}


def test_a_split_may_be_a_link_to_another(tmp_path):
    for left, split in enumerate(["train", "test"], start=1):
        pair("yolo", tmp_path, "a", left, f"images/{split}", f"labels/{split}")
    for kind in ("images", "labels"):
        (tmp_path / kind / "val").symlink_to("test")
    assert boxes_by_split(tmp_path) == {"train": [1], "val": [2], "test": [2]}
    with pytest.warns(DataWarning, match="1 training images have identical copies"):
        DataSet(tmp_path).for_training(0)
