import math

import numpy as np
import pytest
import torch

from uavkernels.models import HSFDETRConfig, Target
from uavkernels.models.networks.decoders.denoising import make_denoising
from uavkernels.models.networks.decoders.queries import (
    DecoderOutput,
    EdgeDistributions,
    make_anchors,
)
from uavkernels.models.networks.losses.criterion import detection_losses
from uavkernels.models.networks.losses.matching import (
    best_tokens,
    match_densely,
    match_hungarian,
    matching_costs,
    union_over_heads,
)
from uavkernels.models.networks.losses.terms import class_loss, overlap_loss
from uavkernels.models.networks.structures import Matches, Predictions, join_targets

BOX = torch.tensor([100, 100, 120, 120], dtype=torch.float64) / 640
RIGHT = torch.tensor([1, 0, 1, 0], dtype=torch.float64) / 640


@pytest.mark.parametrize(
    ("options", "shift", "expected"),
    [
        ({}, 0, 0),
        ({}, 5, 1 - 0.6 / 0.95 + 2 * (5 / 640) ** 2 / 2.5),
        ({"adhw": 1}, 30, 1 + 2 * (30 / 640) ** 2),
        ({"box_loss": "mpdiou"}, 5, 0.4 + 2 * 5**2 / (640**2 + 640**2)),
        ({"box_loss": "giou"}, 30, 1 + 10 / 50),
    ],
)
def test_box_losses_on_a_shifted_20_pixel_box(options, shift, expected):
    loss = overlap_loss(BOX + shift * RIGHT, BOX, HSFDETRConfig(**options))
    assert loss.item() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "positive_weight", "negative_weight"),
    [("vfl", 0.64, 0.75 * 0.25), ("mal", 1, 0.5**1.5)],
)
def test_class_losses_at_a_score_of_one_half(name, positive_weight, negative_weight):
    logits = torch.zeros(2, requires_grad=True)
    loss = class_loss(
        logits, (torch.tensor([0]),), torch.tensor([0.64]), HSFDETRConfig(class_loss=name)
    )
    assert loss.item() == pytest.approx((positive_weight + negative_weight) * math.log(2))
    loss.backward()
    wanted = 0.64 if name == "vfl" else 0.64**1.5
    assert logits.grad[0].item() == pytest.approx(positive_weight * (0.5 - wanted), abs=1e-6)


def boxes_at(*xs, side=0.1):
    return torch.tensor([[x, 0.5, side, side] for x in xs]).view(-1, 4)


def objects_at(*xs, side=0.1):
    return Target(torch.zeros(len(xs), dtype=torch.long), boxes_at(*xs, side=side))


def hungarian(heads, targets, copies):
    objects = join_targets(targets)
    return match_hungarian(matching_costs(heads, objects).numpy(), objects.counts, copies)


def pairs(matches):
    return sorted(zip(*(index.tolist() for index in matches[1:]), strict=True))


@pytest.mark.parametrize(
    ("copies", "expected"),
    [(1, [(1, 0, 1), (1, 2, 0)]), (2, [(1, 0, 1), (1, 1, 1), (1, 2, 0), (1, 3, 0)])],
)
def test_hungarian_matching_gives_each_object_its_nearest_queries(copies, expected):
    boxes = boxes_at(0.2, 0.22, 0.8, 0.77, 0.5).expand(1, 2, 5, 4)
    heads = Predictions(torch.zeros(1, 2, 5, 1), boxes)
    assert pairs(hungarian(heads, [objects_at(), objects_at(0.8, 0.2)], copies)) == expected


def test_in_a_crowd_every_object_gets_a_query_before_any_gets_two():
    heads = Predictions(torch.zeros(1, 1, 3, 1), boxes_at(0.1, 0.1, 0.1)[None, None])
    assert sorted(hungarian(heads, [objects_at(0.1, 0.5, 0.9)], 3).target) == [0, 1, 2]


def test_dense_matching_shares_no_token_and_stays_on_the_map():
    shapes = [(8, 8), (4, 4), (2, 2)]
    anchors = make_anchors(shapes, torch.device("cpu"), torch.float32)
    tokens = Predictions(torch.zeros(2, 84, 1), anchors.expand(2, -1, -1))
    targets = [objects_at(0.001, 1.0), objects_at(0.45, 0.55, side=0.2)]
    best = best_tokens(tokens, join_targets(targets), shapes, torch.ones(2), 4)
    matches = match_densely(*(tensor.numpy() for tensor in best), [2, 2])
    assert len({(image, token) for image, token, _ in pairs(matches)}) == len(matches.query)
    assert set(matches.target.tolist()) == {0, 1, 2, 3}
    assert np.array_equal(matches.image, matches.target // 2)
    centres = torch.cat([target.boxes for target in targets])[matches.target, :2]
    cell = torch.tensor([1 / side for side, _ in shapes for _ in range(side**2)])[matches.query]
    assert ((anchors[matches.query, :2] - centres).abs() <= 1.5 * cell[:, None]).all()


def test_a_crowded_image_makes_a_bounded_number_of_denoising_queries():
    crowd = Target(torch.zeros(2000, dtype=torch.long), torch.rand(2000, 4))
    denoising = make_denoising(join_targets([objects_at(0.5), crowd]), HSFDETRConfig())
    assert denoising.queries.labels.shape == (2, 600)
    assert len(np.unique(denoising.positives.target)) == 301


def test_the_union_keeps_each_querys_most_frequent_object():
    rows = [
        (0, 0, 5, 1),
        (1, 0, 5, 0),
        (2, 0, 5, 1),
        (0, 0, 2, 0),
        (2, 1, 5, 2),
        (0, 1, 3, 4),
        (1, 1, 3, 3),
    ]
    assert pairs(union_over_heads(Matches(*np.array(rows).T))) == [
        (0, 2, 0),
        (0, 5, 1),
        (1, 3, 3),
        (1, 5, 2),
    ]


def test_with_distributions_boxes_are_learned_over_the_union_and_classes_are_not():
    """The proposals match query 0, and both later heads query 1."""
    proposals = Predictions(torch.zeros(1, 2, 1), boxes_at(0.5, 0.7)[None])
    logits = torch.zeros(2, 1, 2, 1, requires_grad=True)
    heads = Predictions(logits, boxes_at(0.6, 0.5).expand(2, 1, 2, 4))
    edges = EdgeDistributions(torch.zeros(1, 1, 2, 4, 33), heads.boxes[0])
    output = DecoderOutput(heads, proposals, [], edges)
    losses = detection_losses(
        output, None, join_targets([objects_at(0.5)]), torch.ones(2), HSFDETRConfig()
    )
    assert losses["l1"].item() == pytest.approx(5 * (0.2 + 0.1 + 0.1) / 2)
    assert losses["fgl"].item() == pytest.approx(0.15 * 4 * math.log(33) / 2, rel=1e-4)
    losses["class"].backward()
    assert logits.grad.sign().flatten().tolist() == [1, -1, 1, -1]
