"""What the rows of each format mean, as labelling tools and benchmarks write them."""

import json

import numpy as np
import pytest

from uavkernels.data.boxes import around_rotated
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.splits import DataSet
from uavkernels.data.survey import survey
from uavkernels.errors import DataWarning, InputError
from uavkernels.metrics.result_files import read_detections
from uavkernels.metrics.scores import score
from uavkernels.metrics.submissions import write_coco_results

from .small_sets import PER_IMAGE, boxes_by_split, coco_file, image, label, pair
from .writers import save, voc_file

pytestmark = pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
BOX = "0 0.25 0.5 0.1 0.25"


def only_split(data, format=None):
    return DataSet(data, format).for_scoring(None)


def found(*boxes, label=0):
    scores = np.linspace(0.9, 0.5, len(boxes))
    return DetectionArrays(np.array(boxes, float), scores, np.full(len(boxes), label))


@pytest.mark.parametrize("more", ["0.91", "17", "0.91 1", "0.91 17", "1 0", "0.91 -1"])
def test_a_yolo_row_with_a_score_or_a_track_is_a_box(tmp_path, more):
    image(tmp_path / "a.png")
    save(tmp_path / "a.txt", f"{BOX} {more}")
    assert only_split(tmp_path).boxes.round(6).tolist() == [[32, 36, 48, 60]]


def test_among_polygons_a_row_of_seven_is_a_triangle_and_among_both_it_is_refused(tmp_path):
    for stem, row in {"a": f"{BOX} 0.5 1", "b": "0 0 0 0.5 0 0.5 0.5 0 0.5"}.items():
        image(tmp_path / f"{stem}.png")
        save(tmp_path / f"{stem}.txt", row)
    assert only_split(tmp_path).boxes.tolist() == [[16, 24, 80, 96], [0, 0, 80, 48]]
    save(tmp_path / "b.txt", f"0 0 0 0.5 0 0.5 0.5 0 0.5\n{BOX} 0.5 2")
    with pytest.raises(InputError, match=r"a\.txt, line 1: it may be a triangle"):
        only_split(tmp_path)


@pytest.mark.parametrize("name", ["classes.txt", "_darknet.labels", "obj.names"])
def test_each_yolo_folder_goes_by_its_own_list_of_classes(tmp_path, name):
    for flight, names in {"north": "car\nbus", "south": "bus\ncar\n\n"}.items():
        pair("yolo", tmp_path / flight, "a", 1)
        save(tmp_path / flight / "labels" / name, names)
    split = only_split(tmp_path)
    assert [split.classes[label].name for label in split.labels] == ["car", "bus"]
    pair("yolo", tmp_path / "west", "a", 1)
    with pytest.raises(InputError, match=f"both .*north.*{name} and .*south.*{name} could name"):
        only_split(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"classes.txt": b"car\n\nbus"}, r"classes\.txt, line 2: it is blank"),
        ({"data.yaml": b"# \xca\xfd\nnames: [car]"}, r"data\.yaml is not UTF-8"),
        ({"drones.yaml": b"# \xca\xfd\ntrain: .\nnames: [car]"}, r"drones\.yaml is not UTF-8"),
        (
            {"data.yaml": b"names: [car, bus]", "classes.txt": b"bus\ncar"},
            r"'bus' is class 1 in .*data\.yaml, but class 0 in .*classes\.txt",
        ),
    ],
)
def test_unclear_class_names_are_refused(tmp_path, files, message):
    pair("yolo", tmp_path, "a", 1)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        only_split(tmp_path)


def test_a_turned_box_is_the_box_around_its_corners():
    random = np.random.default_rng(0)
    for degrees in (0, 90, 180, *random.uniform(-360, 360, 10)):
        corners = np.array([-20 - 4j, 20 - 4j, 20 + 4j, -20 + 4j]) * np.exp(
            np.radians(degrees) * 1j
        )
        x, y = corners.real + 48, corners.imag + 32
        turned = around_rotated(np.array([[28.0, 28, 68, 36]]), np.array([degrees]))
        assert turned[0] == pytest.approx([x.min(), y.min(), x.max(), y.max()], abs=1e-5)


def test_cvats_rotation_is_read_in_coco_and_voc(tmp_path):
    for format in ("coco", "voc"):
        image(tmp_path / format / "a.png")
    coco_file(file := tmp_path / "coco" / "a.json", {"a.png": 8})
    save(file, file.read_text().replace('"bbox"', '"attributes": {"rotation": 90.0}, "bbox"'))
    file = label("voc", tmp_path / "voc" / "a", 8)
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    save(file, file.read_text().replace("</object>", f"{turn}</object>"))
    for format in ("coco", "voc"):
        assert only_split(tmp_path / format).boxes.tolist() == [[4, 16, 28, 32]]


@pytest.mark.parametrize("format", PER_IMAGE)
def test_repeated_rows_are_dropped_and_counted_but_a_run_can_still_resume(tmp_path, format):
    for stem in "ab":
        file = pair(format, tmp_path, stem, 8)[1]
        if format == "voc":
            voc_file(file, [("car", (left, 12, left + 16, 36)) for left in (8, 40, 8)])
        else:
            rows = [label(format, tmp_path / "labels" / stem, x).read_text() for x in (8, 40, 8)]
            save(file, "\n".join(rows))
    assert survey(tmp_path).report()["dropped"] == 2
    with pytest.warns(DataWarning, match="dropped 2 of 6 boxes that are repeated rows"):
        split = only_split(tmp_path)
    perfect = found([8, 12, 24, 36], [40, 12, 56, 36], label=split.labels[0])
    assert score(split, [perfect] * 2).ap == pytest.approx(1)
    # A checkpoint knows its labels by a checksum of the rows as the files state them.
    starts, boxes, _ = split.subset(np.array([1]), "b").as_stated()
    assert (starts.tolist(), boxes[:, 0].round().tolist()) == ([0, 3], [8, 40, 8])


@pytest.mark.parametrize("row", ["30,30,3,0", "30,30,0,3", "500,30,8,8"])
def test_a_visdrone_box_that_nothing_can_match_is_a_miss_unless_it_is_masked(tmp_path, row):
    for stem in "ab":
        pair("visdrone", tmp_path, stem, 8)
    hits = [found([8, 12, 24, 36], label=3)] * 2
    save(tmp_path / "labels" / "a.txt", f"{row},1,4,0,0\n8,12,16,24,1,4,0,0")
    split = only_split(tmp_path)
    assert len(split.boxes) == 2
    assert score(split, hits).ap == pytest.approx(2 / 3)
    assert score(split, hits, "coco").ap == pytest.approx(1)
    save(
        tmp_path / "labels" / "a.txt", "80,30,3,0,1,4,0,0\n8,12,16,24,1,4,0,0\n70,20,40,40,0,0,0,0"
    )
    assert score(only_split(tmp_path), hits).ap == pytest.approx(1)


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_dont_care_is_a_region_that_is_neither_learned_nor_scored(tmp_path, format):
    image(tmp_path / "a.png")
    if format == "voc":
        voc_file(tmp_path / "a.xml", [("DontCare", (80, 0, 160, 90)), ("Car", (8, 12, 24, 36))])
    else:  # With HIT-UAV's own keys.
        content = {
            "images": [{"id": 0, "filename": "a.png"}],
            "annotation": [
                {"image_id": 0, "category_id": 0, "bbox": [80, 0, 80, 90]},
                {"image_id": 0, "category_id": 1, "bbox": [8, 12, 16, 24]},
            ],
            "categories": [{"id": 0, "name": "DontCare"}, {"id": 1, "name": "Car"}],
        }
        save(tmp_path / "val.json", json.dumps(content))
    split = only_split(tmp_path)
    assert (split.classes, split.regions_of(0).tolist()) == (((1, "Car"),), [[80, 0, 160, 90]])
    assert score(split, [found([90, 10, 99, 20], [8, 12, 24, 36])]).ap == pytest.approx(1)
    assert score(split, [found([50, 10, 59, 20], [8, 12, 24, 36])]).ap == pytest.approx(0.5)


@pytest.mark.parametrize(
    "ids", [["0001", "1"], ["7", "8"], [7, 8], ["20240501_120000", "1e3"], ["a", "A"], [0, "x"]]
)
def test_image_ids_come_back_as_they_were_stated(tmp_path, ids):
    coco_file(file := tmp_path / "val.json", {"a.png": 8, "b.png": 40})
    content = json.loads(file.read_text())
    for id, entry, row in zip(ids, content["images"], content["annotations"], strict=True):
        entry["id"] = row["image_id"] = id
        image(tmp_path / entry["file_name"])
    save(file, json.dumps(content))
    split, results = only_split(tmp_path), tmp_path / "results.json"
    hits = [found([8, 12, 24, 36]), found([40, 12, 56, 36])]
    write_coco_results(results, split, split.classes, hits)
    assert [row["image_id"] for row in json.loads(results.read_text())] == ids
    assert score(split, read_detections(results, split)).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("ends", "names"),
    [(["4,0,0", "1,1,2"], ["1", "4"]), (["-1,-1,-1"] * 2, ["1"]), (["4.5,9.1,0", "3,7,0"], ["1"])],
)
def test_mots_eighth_of_ten_columns_is_a_class_unless_it_is_a_place(tmp_path, ends, names):
    image(tmp_path / "img1" / "1.png")
    rows = [f"1,{track},{8 * track},12,16,24,1,{end}" for track, end in enumerate(ends)]
    save(tmp_path / "gt" / "gt.txt", "\n".join(rows))
    assert [name for _, name in only_split(tmp_path).classes] == names


def test_mot_sequences_are_read_in_place_of_their_conversion_to_coco(tmp_path):
    for left, split in enumerate(["train", "test"], start=1):
        image(tmp_path / split / f"swarm{left}" / "img1" / "000001.png")
        save(tmp_path / split / f"swarm{left}" / "gt" / "gt.txt", f"1,1,{left},12,16,24,1,1,1")
    coco_file(tmp_path / "annotations" / "val_half.json", {"swarm1/img1/000001.png": 3})
    assert boxes_by_split(tmp_path) == {"train": [1], "test": [2]}
    assert boxes_by_split(tmp_path, "coco") == {"all": [3]}


def test_visdrones_sequences(tmp_path):
    for left, split in enumerate(["train", "val"], start=1):
        folder = tmp_path / f"VisDrone2019-MOT-{split}"
        for number in (1, 2):
            image(folder / "sequences" / "uav1_v" / f"{number:07}.png")
        rows = f"2,0,{left},12,16,24,1,4,0,0\n1,1,50,50,9,9,0,0,0,0"
        save(folder / "annotations" / "uav1_v.txt", rows)
    assert boxes_by_split(tmp_path) == {"train": [1], "val": [2]}
    split = only_split(tmp_path)
    assert (split.protocol, split.starts.tolist()) == ("visdrone", [0, 0, 1])
    assert (split.classes[split.labels[0]].name, len(split.regions_of(0))) == ("car", 1)
    save(folder / "annotations" / "uav1_v.txt", f"a title\n{rows}")
    with pytest.raises(InputError, match=r"uav1_v\.txt, line 1"):
        only_split(tmp_path)


def test_dotas_versions_are_never_mixed_or_mistaken(tmp_path):
    image(tmp_path / "train" / "images" / "part1" / "images" / "P1.png")
    folders = ["labelTxt-v1.0/labelTxt", "labelTxt-v1.0/Train_Task2_gt/trainset_reclabelTxt"]
    for left, folder in enumerate(folders, start=1):
        label("dota", tmp_path / "train" / folder / "P1", left)
    assert boxes_by_split(tmp_path) == {"train": [1]}
    with pytest.raises(InputError, match=r"holds labels of DOTA v1\.0, not v1\.5"):
        DataSet(tmp_path, "dota-1.5")

    for left, folder in enumerate(["DOTA-v2.0_train", "DOTA-v2.0_train_hbb"], start=3):
        label("dota", tmp_path / "train" / "labelTxt-v2.0" / folder / "P1", left)
    save(tmp_path / "train" / "meta" / "P1.txt", "imagesource:GF\ngsd:0.8")
    with pytest.raises(InputError, match=r"two versions.*dota-1\.0 or dota-2\.0"):
        DataSet(tmp_path)
    assert boxes_by_split(tmp_path, "dota-2.0") == {"train": [3]}
    assert boxes_by_split(tmp_path, "dota-1.0") == {"train": [1]}


def test_one_flights_data_yaml_does_not_name_anothers_classes(tmp_path):
    for flight in ("north", "south"):
        pair("yolo", tmp_path / flight, "a", 1)
    save(tmp_path / "north" / "data.yaml", "names: [car, bus]")
    save(tmp_path / "south" / "classes.txt", "person")
    split = only_split(tmp_path)
    assert [split.classes[label].name for label in split.labels] == ["car", "person"]


def test_mot_exports_that_number_their_classes_differently_are_refused(tmp_path):
    for flight, names in {"north": "car\nbus", "south": "bus\ncar"}.items():
        save(tmp_path / flight / "gt" / "gt.txt", "1,1,8,12,16,24,1,1,1")
        save(tmp_path / flight / "gt" / "labels.txt", names)
    with pytest.raises(InputError, match="number the classes differently"):
        DataSet(tmp_path)


def test_a_class_that_labelimg_added_after_data_yaml_was_written(tmp_path):
    save(pair("yolo", tmp_path, "a", 1)[1], "1 0.5 0.5 0.1 0.1")
    save(tmp_path / "data.yaml", "names: [car]")
    save(tmp_path / "labels" / "classes.txt", "car\nkite")
    assert only_split(tmp_path).classes == ((0, "car"), (1, "kite"))
