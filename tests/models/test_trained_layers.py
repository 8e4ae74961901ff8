"""Our training kernels change nothing but rounding in a whole model."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import uavkernels
from uavkernels.models import create_model
from uavkernels.models.networks.backbones.timm_backbone import TimmBackbone
from uavkernels.models.networks.layers.conv import ConvNorm
from uavkernels.models.networks.layers.trained import DoublingConv2d, Linear, Upsample
from uavkernels.models.networks.layers.windows import in_windows

from ..gpu.stand_in_device import CallCounter
from ..helpers import randomise, some_targets


def joined(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def assert_trains_as_in_float64(model, losses_of):
    results, exact = [], copy.deepcopy(model).double()
    for network, backend in ((model, "cpu"), (exact, "reference")):
        with uavkernels.backend(backend), CallCounter() as counter:
            losses = torch.stack(losses_of(network, next(network.parameters()).dtype))
        losses.sum().backward()
        assert (counter.calls["trained_batch_norm"] > 20) == (backend == "cpu")
        grads = joined(parameter.grad for parameter in network.parameters())
        results.append((losses.detach(), joined(network.buffers()), grads))
    for found, expected, tolerance in zip(*results, (1e-4, 1e-5, 3e-3), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
def test_a_nano_model_has_the_references_losses_statistics_and_gradients(name):
    images, targets = torch.rand(2, 3, 96, 128), some_targets(3, 1)
    assert_trains_as_in_float64(
        randomise(create_model(name, num_classes=3)),
        lambda model, dtype: list(model(images.to(dtype), targets).values()),
    )


def test_so_has_a_backbone_with_affine_blocks():
    images = torch.rand(2, 3, 96, 96)
    assert_trains_as_in_float64(
        TimmBackbone("hgnetv2_b0", pretrained=False),
        lambda model, dtype: [level.sin().mean() for level in model(images.to(dtype))],
    )


@pytest.mark.parametrize("layer", [DoublingConv2d(5), Upsample(), Upsample("bilinear")], ids=str)
def test_a_layer_that_enlarges_is_pytorchs(layer):
    x, grad, results = torch.randn(2, 5, 3, 4, requires_grad=True), torch.randn(2, 5, 6, 8), []
    for backend in ("cpu", "reference"):
        with uavkernels.backend(backend):
            out = layer(x)
        results.append([out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_count_of_flops_is_that_of_pytorchs_layers():
    model, counts = torch.nn.Sequential(ConvNorm(3, 32, 3, 2), ConvNorm(32, 32), Linear(32, 50)), []
    for is_training in (True, False):
        with FlopCounterMode(display=False) as counter:
            model.train(is_training)(torch.rand(1, 3, 64, 64)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("part", ["conv", "norm", "activation"])
def test_a_hook_is_called_in_training(part):
    block, calls = ConvNorm(4, 4), []
    block.get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
    block(torch.rand(2, 4, 3, 3))
    assert calls == [part]


def test_whole_windows_are_the_same_with_and_without_a_gradient():
    def layer(windows):
        return windows.cumsum(2).cumsum(3)[:, :2]

    x = torch.rand(2, 3, 8, 12)
    assert torch.equal(in_windows(layer, x, 4), in_windows(layer, x.requires_grad_(), 4))
