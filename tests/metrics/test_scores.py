import numpy as np
import pytest

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.formats.labels import Kind
from uavkernels.data.splits import DataSet
from uavkernels.metrics.comparison import Comparison
from uavkernels.metrics.ignored_regions import is_covered
from uavkernels.metrics.protocols import PROTOCOLS
from uavkernels.metrics.scores import score

from ..helpers import editing
from .scenes import by_pycocotools, found_of, random_scenes, split_of

CAR, BUS = 3, 8


def at(place, label=CAR, last=Kind.OBJECT):
    """A 20x20 box. `last` is an object's kind, or a detection's score."""
    y, x = (30 * (1 + side) for side in divmod(place, 30))
    return [x, y, x + 20, y + 20, label, last]


def truth_as_found(split, confidence=0.8):
    return [
        DetectionArrays(boxes, np.full(len(boxes), confidence), labels)
        for boxes, labels in map(split.objects, range(len(split)))
    ]


def test_the_truth_scores_one_even_with_an_id_of_zero(dataset):
    with editing(dataset, "train") as content:
        content["annotations"][0]["id"] = 0
        content["categories"].append({"id": 9, "name": "boat"})
    split = DataSet(dataset).read("train")
    scores = score(split, truth_as_found(split))
    assert (scores.ap, scores.ap50, scores.f1, scores.threshold) == pytest.approx((1, 1, 1, 0.4))
    assert (scores.classes[-1].ap, scores.ap_large) == (None, None)


def test_no_detections_score_zero(dataset):
    split = DataSet(dataset).read("train")
    scores = score(split, [found.take(found.scores > 1) for found in truth_as_found(split)])
    assert (scores.ap, scores.f1) == (0, 0)


def test_the_threshold_falls_between_true_and_false_detections(dataset):
    split = DataSet(dataset).read("train")
    found = [
        DetectionArrays(
            np.vstack([boxes, [0, 0, 1, 1]]), np.append(scores, 0.6), np.append(labels, 0)
        )
        for boxes, scores, labels in truth_as_found(split)
    ]
    assert score(split, found).threshold == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("truth", "found", "visdrone", "coco"),
    [
        ([[at(0)], [at(0)], [at(0), at(1, BUS)]], [[at(0, CAR, 0.9)]] * 3, 75, 50),
        ([[at(0), at(5, -1, Kind.REGION)]], [[at(5, CAR, 0.9), at(0, CAR, 0.8)]], 100, 50),
        ([[at(0), at(5, 10, Kind.OTHER)]], [[at(5, CAR, 0.9), at(0, CAR, 0.8)]], 50, 50),
        ([[at(i) for i in range(150)]], [[at(i, CAR, 0.9) for i in range(150)]], 100, 66.34),
        ([[at(0), at(1)]], [[at(0, CAR, 0.9)]], 50, 50.5),
    ],
)
def test_worked_cases_on_which_visdrone_and_coco_differ(truth, found, visdrone, coco):
    scores = [score(split_of(truth), found_of(found), name).ap for name in ("visdrone", "coco")]
    assert [round(100 * ap, 2) for ap in scores] == [visdrone, coco]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["coco", "aitod"])
def test_scores_equal_pycocotools(name, seed, monkeypatch):
    """One seed in four has more detections than coco's cap."""
    monkeypatch.setattr("uavkernels.metrics.comparison.IMAGES_AT_ONCE", 1 + seed % 6)
    truth, found = random_scenes(np.random.default_rng(seed), detections=40 if seed % 4 else 500)
    split, found, protocol = split_of(truth), found_of(found), PROTOCOLS[name]
    sizes = [[0, 1e10], *map(list, protocol.sizes.values())]
    theirs = by_pycocotools(split, found, list(protocol.caps), sizes)().eval

    def mean(values):
        return values[values >= 0].mean() if (values >= 0).any() else None

    ours, precision = score(split, found, name), theirs["precision"][..., -1]
    assert [ours.ap, ours.ap50, ours.ap75] == pytest.approx(
        [mean(precision[rows, ..., 0]) for rows in (slice(None), 0, 5)]
    )
    assert [getattr(ours, f"ap_{size}") for size in protocol.sizes] == pytest.approx(
        [mean(own) for own in precision.T[1:]]
    )
    assert [row.ap for row in ours.classes] == pytest.approx([mean(own) for own in precision.T[0]])
    assert list(ours.ar.values()) == pytest.approx([mean(own) for own in theirs["recall"].T[:, 0]])


@pytest.mark.parametrize("name", PROTOCOLS)
@pytest.mark.parametrize("objects", [90, 900])
def test_the_truth_scores_one_wherever_the_cap_allows(name, objects):
    split = split_of([[at(i) for i in range(objects)], [], [at(3, BUS)]])
    scores = score(split, truth_as_found(split), name)
    assert (scores.ap == pytest.approx(1)) == (objects <= (scores.cap or objects))


def test_visdrones_cap_takes_the_first_rows_after_the_mask_and_before_sorting():
    split = split_of([[at(0), at(1, -1, Kind.REGION)]], "visdrone")
    masked, false, true = at(1, CAR, 0.5), at(2, BUS, 0.1), at(0, CAR, 0.9)
    assert score(split, found_of([[masked] * 9 + [false] * 499 + [true]])).ap == 1
    assert score(split, found_of([[false] * 500 + [true]])).ap == 0


def test_visdrones_unscored_object_absorbs_detections_but_is_still_to_be_found():
    split = split_of([[at(0), [100, 100, 300, 300, CAR, Kind.CROWD]]], "visdrone")
    inside = [[110 + i, 110, 130 + i, 130, CAR, 0.9] for i in range(3)]
    assert score(split, found_of([[*inside, at(0, CAR, 0.5)]])).ap == 0.5


def test_visdrone_also_reports_the_plain_mean():
    split = split_of([[at(0)], [at(0)], [at(0), at(1, BUS)]], "visdrone")
    assert score(split, found_of([[at(0, CAR, 0.9)]] * 3)).ap_plain_mean == 0.5


@pytest.mark.parametrize("seed", range(10))
def test_regions_cover_what_a_painted_mask_covers(seed):
    random, side = np.random.default_rng(seed), 40
    regions, boxes = random.integers(-2, 30, (3, 4)), random.integers(-4, 70, (200, 4)) / 2
    mask = np.zeros((side + 1, side + 1))  # Counted from 1.
    for x, y, w, h in regions.clip(1):
        mask[y : y + h + 1, x : x + w + 1] = 1
    expected = [
        mask[y + 1 : y + h + 1, x + 1 : x + w + 1].sum() / (w * h) >= 0.5
        for x, y, w, h in np.floor(boxes + 0.5).clip(1).astype(int)
    ]
    corners = [np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]]) for rows in (boxes, regions)]
    assert is_covered(*corners, np.array([side, side])).tolist() == expected


@pytest.mark.parametrize(
    ("truth", "found", "ap"),
    [
        ([[0, 0, 9, 9, CAR, 0]], [[0, 0, 9, 4, CAR, 1]], 0),  # Exactly a half, in whole pixels.
        ([[0, 0, 9, 9, CAR, 0]], [[0, 0, 9, 4.1, CAR, 1]], 1),
        ([at(0), at(1)], [at(0, CAR, 1)], 6 / 11),
        ([at(0), at(1, CAR, Kind.DIFFICULT)], [at(1, CAR, 1), at(1, CAR, 1), at(0, CAR, 0.5)], 1),
        # The second detection overlaps the free object enough, but the taken one more.
        ([at(0), [33, 30, 53, 50, CAR, 0]], [at(0, CAR, 1), [31, 30, 51, 50, CAR, 0.9]], 6 / 11),
    ],
)
def test_dotas_rules(truth, found, ap):
    assert score(split_of([truth], "dota"), found_of([found])).ap == pytest.approx(ap)


def test_rates_and_confusion_at_the_best_threshold():
    split = split_of([[at(0), at(1), at(2, BUS), at(3, BUS)]])
    rows = [at(0, CAR, 0.9), at(2, CAR, 0.8), at(9, BUS, 0.7), at(1, CAR, 0.6), at(3, CAR, 0.2)]
    comparison = Comparison(split, found_of([rows]))
    scores = score(split, found_of([rows]))
    assert (scores.threshold, scores.precision, scores.recall) == pytest.approx((0.4, 0.5, 0.5))
    assert (scores.classes[CAR].precision, scores.classes[CAR].f1) == pytest.approx((2 / 3, 0.8))
    cells = np.ix_([CAR, BUS, -1], [CAR, BUS, -1])
    assert comparison.confusion(0.4)[cells].tolist() == [[2, 0, 0], [1, 0, 1], [0, 1, 0]]
