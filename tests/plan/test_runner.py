"""When a detector replays its plan, and when it leaves the network to PyTorch."""

import copy
import pickle

import numpy as np
import pytest
import torch

import uavkernels
from uavkernels.errors import FallbackWarning, InputError
from uavkernels.models import Detector, InferenceSettings, create_model
from uavkernels.models.deploy.plan import runner
from uavkernels.models.deploy.plan.runner import PlanRunner
from uavkernels.models.deploy.torch_runner import TorchRunner
from uavkernels.ops import extension

from ..helpers import TINY_MODEL, randomise
from .comparing import noise

PIXELS = noise(2, 64, 64)


@pytest.fixture
def model():
    return randomise(create_model("hsf-detr-nano", num_classes=2, **TINY_MODEL))


def detector_of(model, **options):
    return Detector(model, ["a", "b"], InferenceSettings(size=64), **options)


def count_calls(detector):
    """Counts runs of the network without a hook, which the runner would notice."""
    calls, network = [], detector.fused_model("a test")
    encode = network.encode
    network.encode = lambda images: calls.append(len(images)) or encode(images)
    return calls


def test_one_plan_serves_every_batch_and_repeats_its_results(model):
    detector = detector_of(model)
    calls, state = count_calls(detector), torch.get_rng_state()
    with torch.inference_mode():
        first = detector.runner(PIXELS)
    np.testing.assert_array_equal(detector.runner(PIXELS).boxes, first.boxes)
    np.testing.assert_array_equal(detector.runner(PIXELS[1:]).logits, first.logits[1:])
    assert calls == [1, 1]  # The recording and its check.
    assert torch.equal(torch.get_rng_state(), state)
    eager = detector_of(model, runner="torch").runner(PIXELS)
    np.testing.assert_allclose(first.boxes, eager.boxes, atol=1e-4)


def test_plans_for_many_sizes_are_kept_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(runner, "MOST_BYTES", 0)
    monkeypatch.setattr(runner, "FEWEST_PLANS", 2)
    monkeypatch.setattr(runner, "CALLS_FOR_A_PLAN", 0)
    model = randomise(create_model("hsf-detr-nano", num_classes=2, local=True, **TINY_MODEL))
    detector = Detector(model, ["a", "b"])
    calls, first = count_calls(detector), {}
    for width, is_new in [
        (64, True),
        (96, True),
        (64, False),
        (128, True),
        (64, False),
        (96, True),
    ]:
        calls.clear()
        boxes = detector.runner(noise(1, 64, width)).boxes
        assert bool(calls) == is_new
        np.testing.assert_array_equal(boxes, first.setdefault(width, boxes))


def test_beyond_the_first_sizes_only_those_that_recur_get_a_plan(monkeypatch):
    planned = []
    monkeypatch.setattr(runner, "try_to_plan", lambda _, size, sibling: planned.append(size[1]))
    model = create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL)
    detector = Detector(model, ["car"])
    for width in [*range(64, 76), 70, 70, 71, 71, 71, 71]:
        detector.runner(noise(1, 64, width))
    assert planned == [*range(64, 70), 71]


def test_a_copy_makes_its_own_plan(model):
    detector = detector_of(model)
    expected = detector.runner(PIXELS).boxes
    for twin in (copy.deepcopy(detector), pickle.loads(pickle.dumps(detector))):
        np.testing.assert_array_equal(twin.runner(PIXELS).boxes, expected)


def test_hooks_the_reference_and_autocast_get_the_network_itself(model):
    detector = detector_of(model)
    detector.runner(PIXELS)
    calls = count_calls(detector)
    contexts = [
        lambda: detector.fused_model("a test").backbone.register_forward_hook(lambda *_: None),
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        lambda: uavkernels.backend("reference"),
        lambda: torch.autocast("cpu"),
    ]
    for context in contexts:
        with context():
            detector.runner(PIXELS)
        detector.runner(PIXELS)
    assert calls == [2] * len(contexts)


def test_only_float32_with_the_extension_has_a_plan(model, monkeypatch):
    assert type(detector_of(model, precision="float32").runner) is PlanRunner
    assert type(detector_of(model, precision="bfloat16").runner) is TorchRunner
    assert type(detector_of(copy.deepcopy(model).double()).runner) is TorchRunner
    with pytest.raises(InputError, match="float32"):
        detector_of(model, runner="plan", precision="float16")
    monkeypatch.setattr(extension, "load_error", "the extension is missing")
    assert detector_of(model).runner(PIXELS).boxes.shape == (2, 12, 4)
    with pytest.raises(InputError, match="is missing"):
        detector_of(model, runner="plan")


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else -x


def test_a_model_that_cannot_be_recorded_runs_in_torch(model):
    model.lateral3 = Branching()
    detector = detector_of(model)
    with pytest.warns(FallbackWarning, match="depend on the image"):
        found = detector.runner(PIXELS)
    expected = detector_of(model, runner="torch").runner(PIXELS)
    np.testing.assert_array_equal(found.boxes, expected.boxes)


@pytest.mark.filterwarnings("error::uavkernels.errors.FallbackWarning")
def test_torchs_default_type_does_not_reach_the_plan():
    model = create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL)
    detector = Detector(model, ["car"], InferenceSettings(size=64), runner="plan")
    torch.set_default_dtype(torch.float64)
    try:
        logits, _ = detector.runner(np.zeros((1, 64, 64, 3), np.uint8))
    finally:
        torch.set_default_dtype(torch.float32)
    assert logits.dtype == np.float32
