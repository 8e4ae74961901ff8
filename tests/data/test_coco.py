import json
import shutil

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.dataset import Category
from uavkernels.data.splits import DataSet
from uavkernels.errors import DataWarning, InputError

from ..helpers import editing, labels_path


def read_split(data, name=None):
    return DataSet(data).for_scoring(name)


def read_training_splits(data):
    return DataSet(data).for_training(0)[:2]


def read_train(data):
    return read_split(data, "train")


def assert_same_labels(found, expected):
    assert found.classes == expected.classes
    for field in ("sizes", "starts", "boxes", "labels", "areas", "crowd"):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field))


def test_boxes_become_corners_grouped_by_image(dataset):
    with editing(dataset, "train") as content:
        content["annotations"] = [
            {"image_id": 2, "category_id": 3, "bbox": [1, 2, 3, 4]},
            {"image_id": 0, "category_id": 1, "bbox": [5, 6, 7, 8], "iscrowd": 1},
            {"image_id": 0, "category_id": 2, "bbox": [-5, 6, 10, 8], "area": 9},
        ]
    split = read_train(dataset)
    assert [split.objects(i)[0].tolist() for i in range(4)] == [
        [[-5, 6, 5, 14]],
        [],
        [[1, 2, 4, 6]],
        [],
    ]
    assert split.labels.tolist() == [0, 1, 2]
    assert split.areas.tolist() == [56, 9, 12]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_tools_save_it(dataset, encoding):
    expected, path = read_train(dataset), labels_path(dataset, "train")
    (dataset / "train").rename(dataset / "Bilder é")
    content = json.loads(path.read_text())
    for image in content["images"]:
        image |= {
            "file_name": f"Bilder é\\{image['file_name']}",
            "id": str(image["id"]),
            "width": 128.0,
        }
    for annotation in content["annotations"]:
        annotation |= {"bbox": [str(number) for number in annotation["bbox"]], "iscrowd": False}
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert_same_labels(read_train(dataset), expected)


def test_images_under_an_images_folder(dataset):
    expected = read_train(dataset)
    (dataset / "images").mkdir()
    (dataset / "train").rename(dataset / "images" / "train")
    assert_same_labels(read_train(dataset), expected)


@pytest.mark.parametrize("parent", ["things", "car"])
def test_a_roboflow_export_with_its_unused_parent_category(dataset, parent):
    expected = read_training_splits(dataset)
    (dataset / "val").rename(dataset / "valid")
    for split, folder in (("train", "train"), ("val", "valid")):
        with editing(dataset, split) as content:
            content["categories"] = [
                {"id": 0, "name": parent, "supercategory": "none"},
                *(category | {"supercategory": parent} for category in content["categories"]),
            ]
        labels_path(dataset, split).rename(dataset / folder / "_annotations.coco.json")
    for data in (dataset, dataset / "train" / "_annotations.coco.json"):
        for pair in zip(read_training_splits(data), expected, strict=True):
            assert_same_labels(*pair)


def test_a_label_file_names_its_split(dataset, monkeypatch):
    assert read_split(labels_path(dataset, "train")).name == "train"
    assert read_split(dataset).name == "val"
    assert read_split(labels_path(dataset, "val"), "train").name == "train"
    monkeypatch.chdir(dataset / "annotations")
    path = labels_path(dataset, "train").relative_to(dataset / "annotations")
    assert [len(split) for split in read_training_splits(path)] == [4, 2]
    with pytest.raises(InputError, match="is the val split"):
        read_training_splits(labels_path(dataset, "val"))


def test_missing_data_is_explained(dataset):
    with pytest.raises(InputError, match="no test split, only train, val"):
        read_split(dataset, "test")
    with pytest.raises(InputError, match="no such file or folder"):
        read_train(dataset / "absent")
    shutil.rmtree(dataset / "annotations")
    with pytest.raises(InputError, match="holds no labels"):
        read_train(dataset)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("annotations", {"category_id": 9}, r"annotations\[1\] \(id 2\) has category_id 9"),
        ("annotations", {"image_id": 77}, r"annotations\[1\] \(id 2\) has image_id 77"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\]\.bbox"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, r"annotations\[1\]\.bbox\[3\].*finite"),
        ("images", {"id": 0}, "2 images have the id 0"),
        ("images", {"file_name": "gone.jpg"}, r"gone\.jpg: No such file"),
        ("images", {"width": 96, "height": 128}, r"gives 96x128 for .*0001\.jpg, which is 128x96"),
        ("categories", {"id": 1}, "2 categories have the id 1"),
        ("categories", {"name": "car"}, "2 categories are named 'car'"),
    ],
)
def test_a_bad_row_is_named(dataset, table, change, message):
    with editing(dataset, "train") as content:
        for label, annotation in zip((1, 2, 3), content["annotations"], strict=False):
            annotation["category_id"] = label
        content[table][1] |= change
    with pytest.raises(InputError, match=rf"instances_train\.json.*{message}"):
        read_train(dataset)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"images": [', "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not valid COCO"),
        ('{"images": [], "categories": []}', "annotations: Field required"),
        ('{"images": [], "categories": [], "annotations": []}', "lists no images"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(dataset, text, message):
    labels_path(dataset, "train").write_text(text)
    with pytest.raises(InputError, match=rf"instances_train\.json.*{message}"):
        read_train(dataset)


def test_boxes_with_no_area_are_dropped_and_counted(dataset):
    total = len(read_train(dataset).boxes)
    with editing(dataset, "train") as content:
        for row, box in enumerate([[5, 5, 0, 9], [5, 5, 9, -2], [200, 5, 9, 9]], start=1):
            content["annotations"][row]["bbox"] = box
    with pytest.warns(DataWarning, match=rf"dropped 3 of {total} boxes.*annotations\[1\]"):
        assert len(read_train(dataset).boxes) == total - 3


def test_a_cut_off_image_is_found_before_training(dataset):
    path = dataset / "train" / "0003.jpg"
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"0003\.jpg.*truncated"):
        read_train(dataset)


def test_labels_refer_to_the_upright_image(dataset):
    expected, path = read_train(dataset), dataset / "train" / "0000.jpg"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    assert_same_labels(read_train(dataset), expected)


def test_classes_are_paired_by_name(dataset):
    split = read_train(dataset)
    theirs = [Category(5, "person"), Category(6, "boat"), Category(7, "truck"), Category(8, "car")]
    paired = split.with_classes(theirs)
    assert paired.classes == tuple(theirs)
    assert [theirs[i].name for i in paired.labels] == [split.classes[i].name for i in split.labels]
    with pytest.raises(InputError, match="class 'car', but the model's classes are 'person'"):
        split.with_classes(theirs[:3])


def test_a_subset_keeps_each_images_own_objects(dataset):
    split = read_train(dataset)
    part = split.subset(np.array([1, 3]), "part")
    for index, original in enumerate([1, 3]):
        assert part.paths[index] == split.paths[original]
        np.testing.assert_equal(part.objects(index), split.objects(original))
