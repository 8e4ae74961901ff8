import json
from pathlib import Path

import numpy as np
import pytest

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.metrics.result_files import read_detections
from uavkernels.metrics.scores import score
from uavkernels.metrics.submissions import SUBMISSIONS, write_coco_results

from .scenes import found_of, random_scenes, split_of


def write(form, folder, split, found):
    if form == "coco":
        write_coco_results(folder / "results.json", split, split.classes, found)
        return folder / "results.json"
    submission = SUBMISSIONS[form](folder, split.classes, list(map(Path, split.paths)))
    submission.start()
    for path, own in zip(split.paths, found, strict=True):
        submission.add(Path(path), own)
    return submission.folder


@pytest.mark.parametrize("form", ["coco", "visdrone", "dota"])
def test_written_detections_score_as_they_did(tmp_path, form):
    truth, found = random_scenes(np.random.default_rng(0))
    split, found = split_of(truth, form), found_of(found)
    assert score(split, read_detections(write(form, tmp_path, split, found), split)) == score(
        split, found
    )


@pytest.mark.parametrize(
    ("form", "name", "row"),
    [
        ("visdrone", "0.txt", "1.00,2.00,10.00,20.50,0.7500000,4,-1,-1\n"),
        ("dota", "Task2_car.txt", "0 0.7500000 1.00 2.00 11.00 22.50\n"),
    ],
)
def test_a_submissions_rows(tmp_path, form, name, row):
    split = split_of([[1, 2, 9, 9, 3, 0]])
    folder = write(form, tmp_path, split, found_of([[1, 2, 11, 22.5, 3, 0.75]]))
    assert (folder / name).read_text() == row


def test_a_class_name_cannot_lead_out_of_the_submission(tmp_path):
    with pytest.raises(InputError, match="cannot name a class"):
        SUBMISSIONS["dota"](tmp_path, [Category(1, "x/../../y")], [])


def test_an_empty_result_list_scores_zero(tmp_path):
    (tmp_path / "a.json").write_text("[]")
    split = split_of([[1, 2, 9, 9, 3, 0]])
    assert score(split, read_detections(tmp_path / "a.json", split)).ap == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 5}, "'5' names no image"),
        ({"category_id": 0}, "category_id 0, but the data set's are 1 pedestrian"),
        ({"bbox": [1, 2]}, r"\[0\]\.bbox"),
        ({"score": float("nan")}, "score"),
    ],
)
def test_a_bad_result_is_named(tmp_path, change, message):
    row = {"image_id": 0, "category_id": 4, "bbox": [1, 2, 3, 4], "score": 0.5}
    (tmp_path / "a.json").write_text(json.dumps([row | change]))
    with pytest.raises(InputError, match=rf"a\.json.*{message}"):
        read_detections(tmp_path / "a.json", split_of([[1, 2, 9, 9, 3, 0]]))
