"""One rule pairs labels with images, and every file is used or named."""

import shutil
import warnings

import pytest

from uavkernels.data.formats import finding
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


@each_format
def test_every_file_is_used_or_named(tmp_path, format):
    pair(format, tmp_path, "a", 1)
    unused = [
        label(format, tmp_path / "labels" / "gone", 2),
        label(format, tmp_path / "backup" / "a", 3),
        image(tmp_path / "masks" / "a.png"),
        image(tmp_path / "not yet labelled" / "b.png"),
    ]
    report = survey(tmp_path).report()
    assert boxes_by_split(tmp_path) == {"all": [1]}
    assert report["images"] == 1
    assert {file for files in report["left_out"].values() for file in files} == set(
        map(str, unused)
    )
    assert all(str(file) in " ".join(report["notes"]) for file in unused)
    with pytest.warns(DataWarning, match="gone"):
        DataSet(tmp_path).for_scoring(None)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("format", "stray"),
    [
        *(("yolo", f"labels/{stem}") for stem in ("b 01.png", "b_1", "b%2001", "b 01 (1)")),
        ("yolo", "labels/7f3a-b 01"),
        ("yolo", "old/b 01"),
        ("voc", "images/b 01"),
    ],
)
def test_an_image_that_a_stray_label_may_belong_to_is_no_background(
    tmp_path, format, stray, listed
):
    pair("yolo", tmp_path, "a", 1)
    label("yolo", tmp_path / "old" / "a", 1)
    label(format, tmp_path / stray, 2)
    for stem in ("b 01", "b 02"):
        image(tmp_path / "images" / f"{stem}.png")
    if listed:
        save(tmp_path / "train.txt", "images/a.png\nimages/b 01.png\nimages/b 02.png")
    (checked,) = survey(tmp_path, "yolo").splits
    assert {path.stem: own for path, own in lefts_of(checked.split).items()} == {
        "a": [1],
        "b 02": [],
    }


@each_format
def test_a_label_never_goes_to_the_same_name_in_another_flight_or_split(tmp_path, format):
    for folder in ("north", "south"):
        pair(format, tmp_path / folder, "a", 1)
    label(format, tmp_path / "north" / "labels" / "b", 2)
    image(tmp_path / "south" / "images" / "b.png")
    assert boxes_by_split(tmp_path) == {"all": [1, 1]}


@each_format
def test_two_readings_are_refused_and_both_are_named(tmp_path, format):
    _, first = pair(format, tmp_path / "labels twice", "a", 1)
    second = label(format, tmp_path / "labels twice" / "images" / "a", 2)
    with pytest.raises(InputError, match=f"both {second} and {first} label"):
        DataSet(tmp_path / "labels twice")
    shutil.copy(first, second)
    assert boxes_by_split(tmp_path / "labels twice") == {"all": [1]}

    label(format, tmp_path / "images twice" / "labels" / "a", 1)
    images = [image(tmp_path / "images twice" / folder / "a.png") for folder in ("ir", "rgb")]
    with pytest.raises(InputError, match=f"both {images[0]} and {images[1]} could be a"):
        DataSet(tmp_path / "images twice")


def test_two_coco_files_for_one_image_are_refused_unless_one_is_given(tmp_path):
    image(tmp_path / "images" / "a.png")
    for left in (1, 2):
        coco_file(tmp_path / f"v{left}.json", {"a.png": left})
    with pytest.raises(InputError, match=r"both .*v1\.json and .*v2\.json label"):
        survey(tmp_path)
    assert boxes_by_split(tmp_path / "v2.json") == {"all": [2]}


def test_a_missing_coco_image_is_not_taken_from_another_split(tmp_path):
    for split in ("train", "val"):
        coco_file(tmp_path / f"{split}.json", {"a.png": 1, "b.png": 2})
        image(tmp_path / split / "a.png")
    image(tmp_path / "train" / "b.png")
    image(tmp_path / "train" / "unlisted.png")
    assert "unlisted.png" in notes_of(tmp_path)
    with pytest.raises(InputError, match=r"val\.json lists a bad image.*val/b\.png"):
        DataSet(tmp_path).read("val")


@pytest.mark.parametrize("layout", ["stale list", "flights"])
def test_the_work_of_finding_images_grows_with_their_number(tmp_path, layout, monkeypatch):
    calls = []
    monkeypatch.setattr(finding, "folded", lambda name: calls.append(name) or name.lower())

    def work(count):
        root = tmp_path / str(count)
        for number in range(count):
            if layout == "flights":
                pair("yolo", root / f"flight{number}", "a", 1)
            else:
                pair("yolo", root, str(number), 1, "", "")
        stated = "/old/flight{}/images/a.png" if layout == "flights" else "data/obj/{}.png"
        save(root / "train.txt", "\n".join(map(stated.format, range(count))))
        calls.clear()
        with warnings.catch_warnings(action="error"):
            assert len(DataSet(root).read("train", decode=False)) == count
        return len(calls)

    assert work(100) <= 11 * work(10)


def test_two_stale_coco_paths_never_share_one_image(tmp_path):
    image(tmp_path / "images" / "a.png")
    coco_file(tmp_path / "result.json", {"/old/day1/a.png": 1, "/old/day2/a.png": 2})
    with pytest.raises(InputError, match=r"both /old/day1/a\.png and /old/day2/a\.png could be"):
        survey(tmp_path)


@pytest.mark.parametrize("format", [*PER_IMAGE, "coco"])
@pytest.mark.parametrize(("here", "gone"), [("north", "south"), ("day1", "day2")])
def test_labels_of_a_missing_flight_never_go_to_another(tmp_path, format, here, gone):
    for stem in "ab":
        image(tmp_path / "images" / here / f"{stem}.png")
    if format == "coco":
        coco_file(tmp_path / "result.json", {f"{here}/a.png": 1, f"{gone}/b.png": 2})
        assert gone in survey(tmp_path).report()["bad_images"][0]
    else:
        label(format, tmp_path / "labels" / here / "a", 1)
        label(format, tmp_path / "labels" / gone / "b", 2)
        assert list(lefts_of(DataSet(tmp_path).read("all")).values()) == [[1]]


@pytest.mark.parametrize("stray", ["labels/b.png.txt", "new/b.txt"])
def test_a_damaged_label_file_under_another_name_is_no_reason_for_background(tmp_path, stray):
    pair("yolo", tmp_path, "a", 1)
    image(tmp_path / "images" / "b.png")
    save(tmp_path / stray, "car 0.5 0.5 0.1 0.1")
    assert survey(tmp_path).report()["images"] == 1
    assert stray in notes_of(tmp_path)
