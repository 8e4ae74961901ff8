import codecs
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError

from .writers import SCENES, WRITERS, save, write_set

each_layout = pytest.mark.parametrize("layout", WRITERS)
LABEL_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".ini")
FIRST_FILES = {
    "visdrone": "VisDrone2019-DET-train/annotations/train é1.txt",
    "voc": "Annotations/train é1.xml",
    "yolo": "labels/train/train é1.txt",
    "dota": "train/labelTxt/trainé1.txt",
    "mot": "train/swarm-01/gt/gt.txt",
}


def scenes_of(split):
    names = [{"1": "bus", "2": "car"}.get(name, name).lower() for _, name in split.classes]
    return [
        [(names[label], tuple(box)) for box, label in zip(boxes.round(6), labels, strict=True)]
        for boxes, labels in map(split.objects, range(len(split)))
    ]


def label_files(root):
    return [file for file in root.rglob("*") if file.suffix in LABEL_SUFFIXES]


def append(file, text):
    save(file, file.read_text(encoding="utf-8") + text)


@each_layout
def test_every_layout_gives_the_same_boxes(tmp_path, layout):
    dataset = DataSet(write_set(tmp_path, layout))
    train, val, division = dataset.for_training(0)
    assert (dataset.format, division) == ({"dut": "voc"}.get(layout, layout), None)
    assert scenes_of(train) == scenes_of(val) == SCENES
    assert train.protocol == (layout if layout in ("visdrone", "dota") else "coco")
    assert not set(train.paths) & set(val.paths)


@each_layout
def test_a_split_is_flat_arrays_that_forked_workers_share(tmp_path, layout):
    split = DataSet(write_set(tmp_path, layout)).read("train")
    assert not split.patches  # Only windows of rasters have these.
    for name, value in vars(split).items():
        if name not in ("name", "source", "protocol", "classes", "patches", "resolution"):
            arrays = value if isinstance(value, tuple) else [value]
            assert not any(array.dtype.hasobject for array in arrays)


def in_rows(change):
    return lambda text, file: (
        change(text) if "txt" in file.suffix and "Main" not in str(file) else text
    )


RESAVED = {
    "windows line ends": lambda text, _: text.replace("\n", "\r\n"),
    "old mac line ends": lambda text, _: text.replace("\n", "\r"),
    "byte-order mark": lambda text, _: "\ufeff" + text,
    "blank rows": lambda text, _: "\n" + text.replace("\n", "\n  \n"),
    "no last line end": lambda text, _: text.rstrip(),
    "spacing": in_rows(
        lambda text: text.replace(" ", "  ").replace(",", ", ").replace("\n", " \n ")
    ),
    "tabs": in_rows(lambda text: re.sub("[ ,]", "\t", text)),
    "semicolons": in_rows(lambda text: re.sub("[ ,]", ";", text)),
    "padded commas": in_rows(lambda text: text.replace(" ", ",").replace("\n", ",,\n") + ",,,\n"),
    "quotes": in_rows(lambda text: re.sub(r"[^ ,\n]+", r'"\g<0>"', text)),
    "letter case": lambda text, _: text.replace("car", "Car", 1).replace("gsd", "GSD"),
    "decomposed accents": lambda text, file: (
        text.replace("é", "e\u0301") if "Main" in str(file) else text
    ),
}


@each_layout
@pytest.mark.parametrize("way", RESAVED)
def test_labels_saved_another_way_give_the_same_boxes(tmp_path, layout, way):
    for file in label_files(write_set(tmp_path, layout)):
        file.write_text(RESAVED[way](file.read_text(encoding="utf-8"), file), "utf-8", newline="")
    assert scenes_of(DataSet(tmp_path).for_training(0)[0]) == SCENES


@pytest.mark.parametrize("layout", FIRST_FILES)
def test_suffixes_in_upper_case(tmp_path, layout):
    for file in list(write_set(tmp_path, layout).rglob("*.*")):
        file.rename(file.with_suffix(file.suffix.upper()))
    assert scenes_of(DataSet(tmp_path).for_training(0)[0]) == SCENES


@pytest.mark.parametrize(
    ("layout", "row", "message"),
    [
        ("visdrone", "1,2,3,4,1,4", "line 3: .* has 6 fields"),
        ("visdrone", "1,2,3,4,1,12,0,0", "line 3: the class is 12"),
        ("visdrone", "1,2,nan,4,1,4,0,0", "line 3: 'nan' is not a usable number"),
        ("visdrone", "#REF!,2,3,4,1,4,0,0", "line 3: '#REF!' is not a usable number"),
        ("visdrone", "1.054;2;3;4;1;4;0;0", "line 3: the point in 1.054 may mark thousands"),
        ("yolo", "0 0,5 0,5 0,1 0,1", "line 3: '0,5'.*decimal point"),
        ("yolo", "0 80 40 10 10", "line 3: 80 is no share"),
        ("yolo", "7 0.5 0.5 0.1 0.1", "line 3: class 7 has no name"),
        ("yolo", "0 0.5 0.5 0.1 0.1 45.5", "line 3: .* has 6 fields"),
        ("dota", "1 2 3 4 5 6 7 car 0", "line 5: 'car' is not a usable number"),
        ("dota", "1 2 3 4 5 6 7 8 0", "line 5: the class is '0'"),
        ("mot", "0,1,1,1,5,5,1,1,1", "line 5: the frame is 0"),
        ("mot", "1,1,1,1,5,5,1", "line 5: it has 7 fields"),
        ("voc", "<object>", "is not well-formed XML.*line 14"),
    ],
)
def test_a_malformed_row_is_named_with_its_file_and_line(tmp_path, layout, row, message):
    file = write_set(tmp_path, layout) / FIRST_FILES[layout]
    append(file, f"{row}\n")
    with pytest.raises(InputError, match=rf"{re.escape(str(file))},? {message}"):
        DataSet(tmp_path).read("train")


@pytest.mark.parametrize("layout", ["visdrone", "yolo", "dota", "mot"])
def test_text_in_another_encoding_is_named(tmp_path, layout):
    file = write_set(tmp_path, layout) / FIRST_FILES[layout]
    file.write_bytes(codecs.BOM_UTF16_LE + file.read_text().encode("utf-16-le"))
    with pytest.raises(InputError, match=rf"{re.escape(str(file))} is not UTF-8"):
        DataSet(tmp_path).read("train")


@each_layout
@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
def test_a_damaged_label_file_is_read_or_refused_but_never_crashes(tmp_path, layout):
    files = sorted(label_files(write_set(tmp_path, layout)))
    scraps = st.sampled_from(["", "-", "1e400", ",", "\n", "<", ":", '"', "\0", "9" * 30, "[", "²"])

    @given(st.sampled_from(files), st.floats(0, 1), st.integers(0, 12), scraps)
    def damage(file, place, length, scrap):
        text = file.read_text(encoding="utf-8")
        start = int(place * len(text))
        save(file, text[:start] + scrap + text[start + length :])
        try:
            outcome = DataSet(tmp_path).for_training(0)[0].boxes
        except InputError as error:
            outcome = str(error)
        save(file, text)
        assert str(tmp_path) in outcome if isinstance(outcome, str) else np.isfinite(outcome).all()

    damage()


def test_visdrones_regions_others_and_unscored_boxes_are_not_objects(tmp_path):
    rows = "0,0,9,9,0,0,0,0\n20,0,9,9,0,11,0,0\n40,0,9,9,0,4,0,0\n50,5,9,0,1,4,0,0,\n"
    append(write_set(tmp_path, "visdrone") / FIRST_FILES["visdrone"], rows)
    with pytest.warns(DataWarning, match=r"dropped 1 of 6 boxes.*é1\.txt, line 6"):
        split = DataSet(tmp_path).read("train")
    assert scenes_of(split) == SCENES
    assert split.regions_of(0).tolist() == [[0, 0, 9, 9]]
    assert split.boxes[split.crowd].tolist() == [[40, 0, 49, 9]]


@pytest.mark.parametrize(
    ("name", "format", "difficult"),
    [("car", None, 1), ("container-crane", None, 0), ("car", "dota-1.5", 0)],
)
def test_only_dota_1_0_has_difficult_objects(tmp_path, name, format, difficult):
    append(write_set(tmp_path, "dota") / FIRST_FILES["dota"], f"1 1 9 1 9 9 1 9 {name} 1\n")
    assert DataSet(tmp_path, format).read("train").difficult.sum() == difficult


def test_ai_tod_is_known_by_its_classes(tmp_path):
    file = write_set(tmp_path, "coco") / "annotations" / "instances_val.json"
    names = [
        "airplane",
        "bridge",
        "storage-tank",
        "ship",
        "swimming-pool",
        "vehicle",
        "person",
        "wind-mill",
    ]
    categories = ", ".join(f'{{"id": {id}, "name": "{name}"}}' for id, name in enumerate(names))
    save(file, re.sub(r'(?s)"categories".*', f'"categories": [{categories}]}}', file.read_text()))
    assert DataSet(tmp_path).read("val").protocol == "aitod"


def test_a_yolo_polygon_gives_the_box_around_it(tmp_path):
    save(write_set(tmp_path, "yolo") / FIRST_FILES["yolo"], "0 0.1 0.5 0.5 0.25 0.25 1")
    assert scenes_of(DataSet(tmp_path).read("train"))[0] == [("bus", (16, 24, 80, 96))]


def test_yolo_with_only_a_list_of_classes(tmp_path):
    (write_set(tmp_path, "yolo") / "data.yaml").unlink()
    save(tmp_path / "labels" / "train" / "classes.txt", "bus\ncar\n")
    assert scenes_of(DataSet(tmp_path).read("train")) == SCENES


def test_two_formats_in_one_folder_need_a_choice(tmp_path):
    write_set(write_set(tmp_path, "voc"), "yolo")
    with pytest.raises(InputError, match="voc and yolo format; choose with --format"):
        DataSet(tmp_path)
    assert scenes_of(DataSet(tmp_path, "yolo").read("val")) == SCENES


def test_xml_entities_are_never_expanded(tmp_path):
    file = write_set(tmp_path, "voc") / FIRST_FILES["voc"]
    text = file.read_text().replace("car", "&name;")
    for value in ('"car"', f'SYSTEM "{tmp_path}/ImageSets/Main/val.txt"'):
        save(file, f"<!DOCTYPE annotation [<!ENTITY name {value}>]>{text}")
        with pytest.raises(InputError, match="line 1: XML entities are not allowed"):
            DataSet(tmp_path).read("train")


def test_yaml_tags_are_never_run(tmp_path):
    append(
        write_set(tmp_path, "yolo") / "data.yaml",
        f"x: !!python/object/apply:os.mkdir [{tmp_path}/ran]",
    )
    with pytest.raises(InputError, match="line 5: YAML tags are not allowed"):
        DataSet(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["coco", "visdrone", "dut", "dota", "mot"])
def test_a_single_split_is_divided_by_seed_and_known_again_after_a_move(tmp_path, layout):
    data = write_set(tmp_path / "set", layout, ["train"])
    with pytest.warns(DataWarning, match="1 of its 3 images are held out by seed"):
        divisions = [DataSet(data).for_training(seed) for seed in (0, 0, *range(1, 6))]
    train, val, division = divisions[0]
    assert sorted([*train.paths, *val.paths]) == sorted(DataSet(data).read("train").paths)
    assert division == divisions[1][2]
    assert len({tuple(val.paths) for _, val, _ in divisions}) > 1
    moved = DataSet(shutil.move(data, tmp_path / "moved"))
    with pytest.warns(DataWarning, match="1 of 3 images that the run held out"):
        assert Path(moved.for_scoring(None, division).paths[0]).name == Path(val.paths[0]).name
    assert len(moved.for_scoring("train", division)) == 3


def test_a_division_knows_images_by_content_where_names_and_sizes_repeat(tmp_path):
    for frame in write_set(tmp_path, "mot", ["train", "test"]).rglob("*.jpg"):
        Image.open(frame).save(frame, "BMP")
    with pytest.warns(DataWarning, match="held out"):
        division = DataSet(tmp_path).for_training(0)[2]
    scored = DataSet(tmp_path).for_scoring(None, division)
    assert (scored.name, len(scored)) == ("test", 3)


@each_layout
@pytest.mark.filterwarnings("error")
def test_what_users_leave_beside_a_set_is_no_part_of_it(tmp_path, layout):
    for image in [*write_set(tmp_path, layout).rglob("*.jpg"), *tmp_path.rglob("*.png")]:
        shutil.copy(image, f"{image}.boxes.jpg")
    save(tmp_path / "args.yaml", "size: !!python/tuple [1, 2]")
    if layout == "voc":
        save(tmp_path / "Annotations" / "classes.txt", "bus\ncar")
    assert [scenes_of(split) for split in DataSet(tmp_path).for_training(0)[:2]] == [SCENES] * 2


def coco_in_a_folder_for_each_split(root):
    for split in ("train", "val", "test"):
        write_set(root / split, "coco", [split])
    return root


def coco_as_ai_tod_names_it(root):
    write_set(root, "coco")
    (root / "train").rename(root / "trainval")
    for old, new in (("train", "training"), ("val", "validation")):
        (root / f"annotations/instances_{old}.json").rename(root / f"annotations/a_{new}_v1.json")
    return root


def coco_in_two_versions(root):
    for file in list((coco_as_ai_tod_names_it(root) / "annotations").iterdir()):
        save(file.with_name(file.name.replace("v1", "v0")), "{}")
    return root / "annotations" / "a_training_v1.json"


def coco_beside_its_folders(root):
    for split in ("train", "val"):
        (write_set(root, "coco", [split]) / f"annotations/instances_{split}.json").rename(
            root / f"{split}.json"
        )
    return root / "train.json"


def voc_by_a_list_of_any_name(root):
    lists = write_set(root, "voc") / "ImageSets" / "Main"
    (lists / "train.txt").rename(lists / "night.txt")
    return lists / "night.txt"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "lay_out",
    [
        coco_in_a_folder_for_each_split,
        coco_as_ai_tod_names_it,
        coco_in_two_versions,
        coco_beside_its_folders,
        voc_by_a_list_of_any_name,
        lambda root: write_set(root, "coco", ["train2019", "val2019"]),
        lambda root: write_set(root, "dut", ["train_set", "val_set"]),
    ],
)
def test_train_and_val_are_found_under_other_names(tmp_path, lay_out):
    train, val, division = DataSet(lay_out(tmp_path)).for_training(0)
    assert (scenes_of(train), scenes_of(val), division) == (SCENES, SCENES, None)
    assert [Path(split.paths[0]).name[:3] for split in (train, val)] == ["tra", "val"]


@pytest.mark.parametrize(("folder", "name"), [("DOTA-v1.5", "car"), ("set", "container-crane")])
def test_dotas_version_holds_for_all_its_splits(tmp_path, folder, name):
    data = write_set(tmp_path / folder, "dota")
    append(data / FIRST_FILES["dota"], f"1 1 9 1 9 9 1 9 {name} 0\n")
    append(data / "val/labelTxt/valé1.txt", "1 1 9 1 9 9 1 9 car 1\n")
    assert not DataSet(data).read("val").difficult.any()


def test_a_stale_yolo_path_never_stands_for_all_the_splits(tmp_path):
    file = write_set(tmp_path, "yolo") / "data.yaml"
    save(file, file.read_text().replace("images/val", "/content/holdout/images"))
    with pytest.warns(DataWarning, match="the val images are not at"):
        assert list(DataSet(tmp_path).parts) == ["train"]


def test_yolo_images_of_one_name_get_ids_of_their_own(tmp_path):
    for kind in ("images", "labels"):
        write_set(tmp_path, "yolo")
        shutil.copytree(tmp_path / kind / "val", tmp_path / kind / "val" / "night")
    assert len(set(DataSet(tmp_path).read("val").ids)) == 6
