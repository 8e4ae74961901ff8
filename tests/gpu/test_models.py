"""The detectors on a GPU."""

import copy

import numpy as np
import pytest
import torch

import uavkernels
from uavkernels.models import Detector, Recipe, Target, create_model
from uavkernels.models.deploy.replay import Replayed
from uavkernels.models.training.stepper import Stepper
from uavkernels.runtime import InferenceSettings

from ..helpers import randomise, some_targets
from ..released.test_files import unpack
from .stand_ins import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]
pytestmark.append(pytest.mark.filterwarnings("error::uavkernels.errors.FallbackWarning"))
each_model = pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@each_model
def test_the_features_and_their_gradients_equal_the_cpus(name):
    model, images = randomise(create_model(name, num_classes=3)).eval(), torch.rand(2, 3, 96, 160)

    def results(network, inputs):
        inputs = inputs.clone().requires_grad_()
        maps = network.encode(inputs)
        return [*maps, *torch.autograd.grad(sum(level.square().mean() for level in maps), inputs)]

    on_gpu = results(copy.deepcopy(model).to(DEVICE), images.to(DEVICE))
    for found, wanted in zip(on_gpu, results(model, images), strict=True):
        assert (found.cpu() - wanted).norm() < 2e-3 * wanted.norm()


@each_model
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_training_under_autocast_learns(name, precision):
    model = create_model(name, num_classes=3).to(DEVICE)
    stepper = Stepper(model, Recipe(precision=precision))
    images = torch.rand(2, 3, 128, 128, device=DEVICE)
    targets = [Target(*(part.to(DEVICE) for part in target)) for target in some_targets(3, 2)]
    steps = [stepper.step(images, targets, 1e-3) for _ in range(60)]
    boxes = [losses["l1"] for losses in steps if losses]
    assert len(boxes) >= 50
    assert np.mean(boxes[-5:]) < 0.8 * np.mean(boxes[:5])


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_replay_equals_a_plain_call_on_new_data_and_shapes(name, dtype):
    model = randomise(create_model(name, num_classes=3)).fuse().to(DEVICE, dtype)
    calls, encode = [], model.encode
    model.encode = lambda images: calls.append(1) or encode(images)
    replayed = Replayed(model)
    inputs = [torch.rand(batch, 3, 100, 150).to(DEVICE, dtype) for batch in (1, 2) * 4]
    found = [replayed(images) for images in inputs]
    assert len(calls) == 2 * 4  # Two plain calls, one on the capture's stream, and the capture.
    torch.testing.assert_close(found, [model(images) for images in inputs], rtol=0, atol=0)


def test_a_models_hooks_are_called_every_time():
    model, calls = create_model("hsf-detr-nano").fuse().to(DEVICE), []
    model.pyramid.register_forward_hook(lambda *_: calls.append(1))
    replayed = Replayed(model)
    for _ in range(5):
        replayed(torch.rand(1, 3, 64, 64, device=DEVICE))
    assert len(calls) == 5


def test_a_detector_finds_the_same_with_and_without_a_graph():
    model = randomise(create_model("hsf-detr-nano", num_classes=1)).to(DEVICE)
    settings = InferenceSettings(size=(128, 128))
    images = list(np.random.default_rng(0).integers(256, size=(4, 90, 120, 3), dtype=np.uint8))
    expected = Detector(model, ["car"], settings, cuda_graph=False, batch_size=1).predict(images, 0)
    assert expected[0].detections
    detector = Detector(model, ["car"], settings, batch_size=1)
    assert detector.predict(images, 0) == expected
    with torch.inference_mode():
        assert copy.deepcopy(detector).predict(images, 0) == expected
    with uavkernels.backend("reference"):
        assert len(detector.predict(images, 0)) == 4


def test_an_onnx_file_gives_on_the_cuda_provider_what_it_gives_on_the_cpu(tmp_path):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    path = unpack("model.onnx", tmp_path)
    on_cpu, on_gpu = (Detector.load(path, device) for device in ("cpu", "cuda"))
    pixels = np.random.default_rng(0).integers(256, size=(2, *on_cpu.inference.size, 3), dtype="u1")
    found, expected = (np.sort(each.runner(pixels).logits, 1) for each in (on_gpu, on_cpu))
    np.testing.assert_allclose(found, expected, atol=0.05)  # Its convolutions are TF32.
