"""Each preset and ablation, with random weights, against the same model in float64."""

import copy

import numpy as np
import pytest
import torch

import uavkernels
from uavkernels.models import create_model
from uavkernels.models.catalog import PRESETS
from uavkernels.models.deploy.plan.compiled import Plan
from uavkernels.models.deploy.torch_runner import to_inputs

from ..helpers import randomise
from .comparing import noise

ABLATIONS = {
    "hsf-detr-nano": [
        {"hpfnet": False},
        {"multiscalenet": False},
        {"pacst": False},
        {"mpc_steps": 2},
        {"mpc_steps": 5},
        {"attention_step": 0},
        {"attention_step": 3},
        {"mask_border_anchors": True},
        {"num_classes": 1, "decoder_layers": 1, "points": (1, 2, 5)},
    ],
    "autouavformer-nano": [
        {"mkcd": False},
        {"mkcd_centre": 3},
        {"mkcd_centre": 5},
        {"mkcd_kernels": (3, 11)},
        {"backbone": "hgnetv2_nano", "zero_pad_stem": True},
        {"sr_weight": 0, "mask_border_anchors": True},
        {"architecture": "{1; 3; 8; 72; 3}"},
    ],
}
REPEATS = {"autouavformer-detfly", "autouavformer-swarm"}


def joined(results):
    return np.concatenate([np.asarray(result, np.float64) for result in results], -1)


def error_of(found, exact):
    """Rounding may swap queries of almost equal scores, so each is compared with its nearest."""
    distances = np.linalg.norm(joined(found)[:, :, None] - joined(exact)[:, None], axis=-1)
    return np.linalg.norm(distances.min(1)) / np.linalg.norm(joined(exact))


@torch.no_grad()
def compare(name, size, **options):
    model = randomise(create_model(name, **{"num_classes": 3} | options)).fuse()
    plan, pixels = Plan(model, size), noise(2, *size)
    images = to_inputs(pixels, torch.device("cpu"))
    with uavkernels.backend("reference"):
        plain, exact = model(images), copy.deepcopy(model).double()(images.double())
    assert error_of(plan(pixels), exact) <= 4 * error_of(plain, exact) + 4 * 2**-23
    return plan


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in REPEATS)) for n in PRESETS]
)
def test_a_preset(name):
    assert compare(name, (50, 90)).torch_ops == []


@pytest.mark.parametrize(
    ("name", "options"), [(name, each) for name in ABLATIONS for each in ABLATIONS[name]], ids=str
)
def test_an_ablation(name, options):
    assert compare(name, (96, 120), **options).torch_ops == []


@pytest.mark.parametrize(
    "size", [(192, 192), (288, 480), pytest.param((1088, 1920), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    ("name", "options"),
    [("hsf-detr-nano", {}), ("autouavformer-nano", {"backbone": "plain_nano"})],
    ids=str,
)
def test_a_local_model_with_one_window_or_many(name, options, size):
    assert compare(name, size, local=True, **options).torch_ops == []


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_instruction_set(name, isa):
    compare(name, (160, 192))


@pytest.mark.parametrize(
    "backbone",
    ["test_resnet", "test_efficientnet"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ["convnext_atto", "mobilenetv3_small_050", "regnety_002", "efficientvit_b0"]
    ],
)
def test_a_timm_backbone(backbone):
    compare("autouavformer-nano", (64, 96), backbone=backbone)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_at_a_large_size(name):
    torch.set_num_threads(2)
    assert compare(name, (420, 500)).torch_ops == []
