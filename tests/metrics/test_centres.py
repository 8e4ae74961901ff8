import numpy as np
import pytest

from uavkernels.data.formats.labels import Kind
from uavkernels.metrics.comparison import FALSE, TRUE, UNCOUNTED, Comparison
from uavkernels.metrics.scores import score

from .scenes import found_of, random_scenes, split_of

LOOSE = [100, 100, 200, 140, 0, Kind.OBJECT]


def around(x, y, confidence=0.9, half=2, label=0):
    return [x - half, y - half, x + half, y + half, label, confidence]


def by_centres(truth, found):
    return score(split_of([truth]), found_of([found]), "centres")


@pytest.mark.parametrize(
    ("detection", "ap"),
    [
        (around(150, 120), 1),
        (around(200, 100), 1),  # The edge belongs to the box.
        (around(150, 120, half=100), 1),
        (around(150, 120, half=0), 1),
        (around(150, 141), 0),
        (around(200.01, 120, half=60), 0),
        (around(150, 120, label=1), 0),
    ],
)
def test_only_the_centre_and_the_class_decide(detection, ap):
    assert by_centres([LOOSE], [detection]).ap == ap


def test_a_label_is_hit_once_by_the_best_score():
    scores = by_centres([LOOSE], [around(150, 120, 0.3), around(101, 101, 0.9)])
    assert (scores.ap, scores.f1, scores.threshold) == pytest.approx((1, 1, 0.6))
    assert (scores.ap50, scores.ap75, scores.classes[0].ap50, scores.ap_medium) == (None,) * 4
    assert (scores.cap, scores.ar) == (None, {})


def test_the_nearest_free_label_wins():
    truth = [LOOSE, [160, 100, 260, 140, 0, Kind.OBJECT]]
    assert by_centres(truth, [around(190, 120), around(110, 120, 0.5)]).recall == 1
    assert by_centres(truth, [around(170, 120), around(110, 120, 0.5)]).recall == 0.5
    assert by_centres(truth, [around(170, 120), around(170, 120, 0.5)]).recall == 1


@pytest.mark.parametrize("seed", range(12))
def test_the_outcomes_are_those_of_a_plain_loop(seed):
    truth, found = random_scenes(np.random.default_rng(seed))
    comparison = Comparison(split := split_of(truth), found_of(found), "centres")
    taken, expected = set(), []
    for box, label, image in zip(
        comparison.boxes, comparison.labels, comparison.images, strict=True
    ):
        centre, options = (box[:2] + box[2:]) / 2, []
        for row in range(split.starts[image], split.starts[image + 1]):
            low, high = split.boxes[row].reshape(2, 2)
            if split.labels[row] == label and (low <= centre).all() and (centre <= high).all():
                options.append((split.crowd[row], np.hypot(*centre - (low + high) / 2), -row))
        best = min((own for own in options if own[2] not in taken), default=None)
        if best is None:
            expected.append(FALSE)
        elif best[0]:
            expected.append(UNCOUNTED)
        else:
            expected.append(TRUE)
            taken.add(best[2])
    assert comparison.outcomes().tolist() == [expected]
