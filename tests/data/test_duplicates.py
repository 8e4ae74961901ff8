import numpy as np
import pytest
import torch

from uavkernels.data import duplicates
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.duplicates import suppress_duplicates
from uavkernels.models.networks.boxes import iou


@pytest.mark.parametrize("limit", [0.1, 0.55, 0.8])
def test_it_equals_a_greedy_pass_over_all_pairs(limit):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 25, (300, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 40, (300, 2))])
    found = DetectionArrays(boxes, random.random(300), random.integers(2, size=300))
    overlaps, kept = iou(torch.tensor(boxes)[:, None], torch.tensor(boxes)).numpy(), []
    for i in np.argsort(-found.scores):
        is_near = np.abs(boxes[kept] - boxes[i]).max(1) <= 1.5
        coincides = is_near | (overlaps[i, kept] > max(limit, 0.65))
        is_alike = found.labels[kept] == found.labels[i]
        if not np.where(is_alike, overlaps[i, kept] > limit, coincides).any():
            kept.append(i)
    assert 2 < len(kept) < 300
    np.testing.assert_equal(suppress_duplicates(found, limit), found.take(kept))


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ((0, 0, 40, 30), (2, 1, 42, 32), [1]),
        ((0, 0, 5, 5), (1, 1, 6, 6), [1]),
        ((0, 0, 5, 5), (4, 0, 9, 5), [1, 0]),
        ((4, 0, 25, 20), (0, 0, 30, 26), [1, 0]),  # A person on a bicycle, seen from above.
        ((2, 0, 8, 10), (0, 2, 10, 12), [1, 0]),  # The same from further away.
    ],
)
def test_one_object_gets_one_label_but_a_rider_keeps_the_bicycle(first, second, kept):
    found = DetectionArrays(np.array([first, second], float), np.array([0.6, 0.7]), np.arange(2))
    assert suppress_duplicates(found, 0.55).labels.tolist() == kept


def test_few_boxes_and_many_find_the_same_pairs(monkeypatch):
    random = np.random.default_rng(0)
    first, second = (random.integers(20, size=(n, 4)).astype(float) for n in (30, 40))
    reach = random.integers(5, size=30).astype(float)
    by_comparing = duplicates.pairs_within(first, second, reach)
    assert by_comparing.shape[1] > 30
    for limit in ("FEWEST_FOR_A_SWEEP", "FEW_PAIRS"):
        monkeypatch.setattr(duplicates, limit, 0)
        np.testing.assert_array_equal(by_comparing, duplicates.pairs_within(first, second, reach))
