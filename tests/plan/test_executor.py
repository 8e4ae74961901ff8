"""A plan's threads, its memory, and the networks that it refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from uavkernels.models import create_model
from uavkernels.models.deploy.plan import lowering
from uavkernels.models.deploy.plan.compiled import Plan
from uavkernels.models.deploy.plan.recording import PlanError

from ..helpers import TINY_MODEL, randomise
from .comparing import check_plan, noise

SIZE = (70, 120)


@pytest.fixture(scope="module")
def plan():
    torch.manual_seed(0)
    return Plan(randomise(create_model("hsf-detr-nano", **TINY_MODEL)).fuse(), SIZE)


@pytest.mark.parametrize(("threads", "batch"), [(1, 3), (2, 1), (2, 5), (3, 2), (5, 1)])
def test_results_depend_on_neither_threads_nor_batch(plan, threads, batch):
    pixels = noise(batch, *SIZE)
    torch.set_num_threads(1)
    alone = [plan(image[None]) for image in pixels]
    torch.set_num_threads(threads)
    for found, expected in zip(plan(pixels), zip(*alone, strict=True), strict=True):
        np.testing.assert_array_equal(found, np.concatenate(expected))


def test_several_threads_may_call_one_plan(plan):
    batches = [noise(3, *SIZE)[start:] for start in range(3)] * 4
    expected = [plan(batch)[1] for batch in batches]
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[2]) as pool:
        for found, boxes in zip(pool.map(plan, batches), expected, strict=True):
            np.testing.assert_array_equal(found[1], boxes)


def test_pixels_may_have_any_strides_but_no_other_shape(plan):
    mirrored = noise(2, *SIZE)[:, :, ::-1]
    np.testing.assert_array_equal(plan(mirrored)[0], plan(mirrored.copy())[0])
    with pytest.raises(ValueError, match="takes uint8"):
        plan(noise(1, 64, 64))


def test_the_arena_does_not_grow_with_depth():
    def arena(depth):
        layers = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(depth)))
        return check_plan(lambda images: [layers(images)]).arena_floats

    assert arena(12) == arena(4)


def test_an_error_in_a_step_reaches_the_caller():
    def network(images):
        best = images.permute(0, 2, 3, 1).flatten(1).topk(1).indices
        return [torch.ones(300, 2)[best]]

    torch.set_num_threads(2)
    plan, pixels = Plan(network, (10, 11)), np.zeros((2, 10, 11, 3), np.uint8)
    pixels[1, -1, -1] = 255
    with pytest.raises(IndexError):
        plan(pixels)
    assert plan(pixels[:1])[0].shape == (1, 1, 2)


def overwrite_a_part(x):
    x = x + 1
    x[:, 0] = 0
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.mean() > 0.4 else -x,
        lambda x: x[x > 0.5].sum()[None],
        overwrite_a_part,
        lambda x: torch.zeros(x.shape).add_(x),
        lambda x: torch.add(x, 1, out=torch.empty(x.shape)),
        lambda x: x.view(torch.int32).float(),
        lambda x: x.double(),
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x + x.flatten().tolist()[0],
    ],
)
def test_what_a_replay_could_get_wrong_is_refused(function):
    with pytest.raises(PlanError):
        Plan(lambda images: [function(images)], (4, 4))


def test_a_wrong_plan_is_not_trusted(monkeypatch):
    monkeypatch.setitem(lowering.RULES, "aten.silu.default", lowering.RULES["aten.gelu.default"])
    with pytest.raises(PlanError, match="other results"):
        Plan(lambda images: [nn.functional.silu(images)], (4, 4))
