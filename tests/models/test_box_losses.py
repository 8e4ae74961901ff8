"""The Focaler and Wise losses, on cases that are worked out by hand."""

import pytest
import torch

from uavkernels.models import HSFDETRConfig, Recipe, create_model
from uavkernels.models.networks.losses.terms import WiseGain, build_wise_gain, overlap_loss
from uavkernels.models.training.stepper import Stepper

from ..helpers import LEAN_MODEL, some_targets

# They share 1/16 of a union of 7/16, in a hull of 9/16. Each corner is 1/4 off in x and in y.
TRUE = torch.tensor([[0, 0, 0.5, 0.5]], dtype=torch.float64)
SHIFTED = TRUE + 0.25
IOU, FOCALER, HULL, CORNERS = 1 / 7, 1 / 7 / 0.95, 2 / 9, 1 / 4


def gain(outlier_degree):
    return outlier_degree / (2.7 * 1.7 ** (outlier_degree - 2.7))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("focaler-giou", 1 - FOCALER + HULL),
        ("wise-giou", gain((1 - IOU) / (1 - 0.01 * IOU)) * (1 - IOU + HULL)),
        ("wise-mpdiou", gain((1 - IOU) / (1 - 0.01 * IOU)) * (1 - IOU + CORNERS / 2)),
        ("focaler-wise-giou", gain((1 - FOCALER) / (1 - 0.01 * FOCALER)) * (1 - FOCALER + HULL)),
    ],
)
def test_a_shifted_box_and_an_exact_one(name, expected):
    config = HSFDETRConfig(box_loss=name)
    wise_gain = build_wise_gain(config)
    assert overlap_loss(SHIFTED, TRUE, config, wise_gain).item() == pytest.approx(expected)
    assert overlap_loss(TRUE, TRUE, config, wise_gain).item() == pytest.approx(0, abs=1e-9)


def test_the_gain_is_one_at_delta_and_falls_for_the_best_and_the_worst():
    wise_gain = WiseGain().eval()
    wise_gain.mean.fill_(0.1)
    best, ordinary, at_delta, worst = wise_gain(torch.tensor([0.01, 0.19, 0.27, 1]))
    assert at_delta == pytest.approx(1)
    assert max(best, worst) < 0.2 < 1 < ordinary
    assert wise_gain.mean == 0.1  # Only training moves it.


def test_the_gain_takes_no_gradient_and_no_boxes_leave_the_mean():
    wise_gain, boxes = WiseGain().eval(), SHIFTED.clone().requires_grad_()
    plain, wise = (
        torch.autograd.grad(overlap_loss(boxes, TRUE, HSFDETRConfig(box_loss=n), wise_gain), boxes)
        for n in ("giou", "wise-giou")
    )
    torch.testing.assert_close(wise[0], gain(1 - IOU) * plain[0])
    wise_gain.train()(torch.zeros(0))
    assert wise_gain.mean == 1


def test_the_mean_survives_a_resume_and_a_skipped_step():
    def stepper():
        model = create_model("hsf-detr-nano", num_classes=3, box_loss="wise-giou", **LEAN_MODEL)
        return Stepper(model, Recipe())

    first, second, batch = stepper(), stepper(), (torch.rand(2, 3, 64, 64), some_targets(2, 1))
    first.step(*batch, 1e-3)
    mean = first.model.decoder.wise_gain.mean.clone()
    assert 0.99 < mean < 1
    second.restore({name: tensor.clone() for name, tensor in first.state().items()})
    assert second.step(batch[0] * torch.nan, batch[1], 1e-3) is None
    assert second.model.decoder.wise_gain.mean == mean
    assert second.step(*batch, 1e-3) == first.step(*batch, 1e-3)
