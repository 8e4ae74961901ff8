import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from uavkernels.data.coco import read_split
from uavkernels.data.dataset import Found
from uavkernels.metrics.coco import score_coco

from ..helpers import editing, labels_path


def truth_as_found(split, score=0.8):
    return [
        Found(boxes, np.full(len(boxes), score), labels)
        for boxes, labels in map(split.objects, range(len(split)))
    ]


def test_the_truth_scores_one_even_with_an_id_of_zero(dataset):
    with editing(dataset, "train") as content:
        content["annotations"][0]["id"] = 0
        content["categories"].append({"id": 9, "name": "boat"})
    split = read_split(dataset, "train")
    scores = score_coco(split, truth_as_found(split))
    assert (scores.ap, scores.ap50, scores.f1, scores.threshold) == pytest.approx((1, 1, 1, 0.4))
    assert (scores.classes[-1].ap, scores.ap_large) == (None, None)


def test_no_detections_score_zero(dataset):
    split = read_split(dataset, "train")
    scores = score_coco(split, [found.take(found.scores > 1) for found in truth_as_found(split)])
    assert (scores.ap, scores.f1) == (0, 0)


def test_the_threshold_falls_between_true_and_false_detections(dataset):
    split = read_split(dataset, "train")
    found = [
        Found(np.vstack([boxes, [0, 0, 1, 1]]), np.append(scores, 0.6), np.append(labels, 0))
        for boxes, scores, labels in truth_as_found(split)
    ]
    assert score_coco(split, found).threshold == pytest.approx(0.7)


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_pycocotools_on_the_file_itself(dataset, seed):
    random = np.random.default_rng(seed)
    with editing(dataset, "train") as content:
        content["annotations"][seed]["iscrowd"] = 1
    split = read_split(dataset, "train")
    found, results = [], []
    for image in range(len(split)):
        rows = random.integers(split.starts[image], split.starts[image + 1], 12)
        boxes = split.boxes[rows] + random.uniform(-2, 2, (12, 4))
        found.append(Found(boxes, random.random(12), split.labels[rows]))
        results += [
            {
                "image_id": image,
                "category_id": label + 1,
                "score": score,
                "bbox": [*box[:2], *(box[2:] - box[:2])],
            }
            for box, score, label in zip(*found[-1], strict=True)
        ]
    truth = COCO(labels_path(dataset, "train"))
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    for stage in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        stage()
    scores = score_coco(split, found)
    assert 0 < scores.ap < scores.ap50
    assert [scores.ap, scores.ap50, scores.ap75, scores.ap_small] == pytest.approx(
        evaluator.stats[:4]
    )
