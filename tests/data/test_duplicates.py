import numpy as np
import pytest
import torch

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
        if all(found.labels[i] != found.labels[k] or overlaps[i, k] <= limit for k in kept):
            kept.append(i)
    assert 2 < len(kept) < 300
    np.testing.assert_equal(suppress_duplicates(found, limit), found.take(kept))
