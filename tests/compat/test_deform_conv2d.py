from functools import partial

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

import uavkernels
from uavkernels.compat import deform_conv2d, deformable_convolution
from uavkernels.ops import extension

from ..ops.conftest import ISAS
from .comparison import assert_same, kept_bytes, layouts, seeds


@pytest.fixture
def at_any_size(monkeypatch):
    """Small calls take our kernels too, some of them in several turns."""
    monkeypatch.setattr(deformable_convolution, "LEAST_SAMPLES", 0)
    monkeypatch.setattr(deformable_convolution, "SAMPLES_AT_ONCE", 2000)


@pytest.fixture
def without_torchvision(monkeypatch):
    monkeypatch.setattr(deformable_convolution, "HAS_TORCHVISION", False)


def both(**options):
    options = {"padding": 1} | options
    return partial(deform_conv2d, **options), partial(torchvision.ops.deform_conv2d, **options)


def small_call(batch=2, channels=4, side=5):
    return {
        "input": torch.randn(batch, channels, side, side),
        "offset": torch.randn(batch, 18, side, side),
        "weight": torch.randn(6, channels, 3, 3),
        "bias": torch.randn(6),
        "mask": torch.rand(batch, 9, side, side),
    }


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


OFFSETS = {
    "zero": torch.zeros,
    "whole": lambda shape: torch.randint(-4, 5, shape).float(),
    "tiny": lambda shape: 1e-7 * torch.randn(shape),
    "near": torch.randn,
    "far": lambda shape: 20 * torch.randn(shape),
}


@pytest.mark.parametrize("offsets", OFFSETS)
@settings(max_examples=15)
@given(data=st.data())
def test_drawn_calls_equal_torchvisions(at_any_size, offsets, data):
    torch.manual_seed(data.draw(seeds))
    batch, groups, offset_groups, width, outputs = (data.draw(st.integers(1, 3)) for _ in range(5))
    kernel, stride, dilation = (data.draw(pairs(1, most)) for most in (4, 3, 2))
    padding, sides = data.draw(pairs(0, 3)), data.draw(pairs(7, 23))
    out = [
        (sides[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        for i in (0, 1)
    ]
    taps = offset_groups * kernel[0] * kernel[1]
    tensors = {
        "input": torch.randn(batch, groups * offset_groups * width, *sides),
        "offset": OFFSETS[offsets]((batch, 2 * taps, *out)),
        "weight": torch.randn(groups * outputs, offset_groups * width, *kernel),
    }
    if data.draw(st.booleans()):
        tensors["mask"] = torch.randn(batch, taps, *out)
    if data.draw(st.booleans()):
        tensors["bias"] = torch.randn(groups * outputs)
    tensors = {name: data.draw(layouts)(tensor) for name, tensor in tensors.items()}
    functions = both(stride=stride, padding=padding, dilation=dilation)
    assert assert_same(*functions, tensors, data.draw(layouts))
    torch.testing.assert_close(*(f(**tensors) for f in functions), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("isa", ISAS)
def test_many_channels_on_each_instruction_set(monkeypatch, isa):
    monkeypatch.setattr(extension, "kernels", ISAS[isa])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert assert_same(*both(), small_call(channels=21, side=23))


@pytest.mark.parametrize("sides", [(7, 211), (41, 56), (1000, 3)], ids=str)
def test_zero_offsets_read_each_pixel_exactly(at_any_size, sides):
    x = torch.randn(1, 2, *sides)
    assert torch.equal(deform_conv2d(x, torch.zeros_like(x), torch.eye(2)[..., None, None]), x)


@pytest.mark.parametrize("name", ["offset", "mask"])
@pytest.mark.parametrize("number", [torch.nan, torch.inf, -1e30])
def test_wild_numbers_give_what_torchvision_gives(at_any_size, name, number):
    tensors = small_call()
    tensors[name][0, 0, 0, 0] = number
    assert_same(*both(), tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("autocast", [False, True])
def test_types_follow_torchvisions(at_any_size, dtype, autocast):
    functions = map(torch.autocast("cpu", enabled=autocast), both())
    tensors = {name: tensor.to(dtype) for name, tensor in small_call().items()}
    assert assert_same(*functions, tensors) == (dtype == torch.float32)


@pytest.mark.parametrize("has_torchvision", [False, True])
@pytest.mark.parametrize(("batch", "dtype"), [(0, torch.float32), (2, torch.float64)], ids=str)
def test_calls_that_no_kernel_serves(monkeypatch, has_torchvision, batch, dtype):
    monkeypatch.setattr(deformable_convolution, "HAS_TORCHVISION", has_torchvision)
    tensors = {name: tensor.to(dtype) for name, tensor in small_call(batch).items()}
    tensors["offset"].round_()
    assert not assert_same(*both(), tensors)


@pytest.mark.parametrize(
    "change",
    [
        {"offset": torch.zeros(2, 18, 5)},
        {"input": torch.zeros(3, 4, 5, 5)},
        {"input": torch.zeros(2, 4, 1, 1), "padding": 0},
        {"offset": torch.zeros(2, 18, 5, 4)},
        {"offset": torch.zeros(2, 9, 5, 5)},
        {"offset": torch.zeros(2, 20, 5, 5)},
        {"offset": torch.zeros(2, 54, 5, 5), "mask": None},
        {"offset": torch.zeros(2, 18, 5, 5).double()},
        {"weight": torch.zeros(6, 3, 3, 3)},
        {"weight": torch.zeros(6, 1, 3, 3)},
        {"mask": torch.zeros(2, 18, 5, 5)},
        {"mask": torch.zeros(1, 9, 5, 5)},
        {"bias": torch.zeros(5)},
        {"padding": -1},
        {"dilation": 0},
    ],
)
def test_bad_input_is_refused_as_torchvision_refuses_it(at_any_size, change):
    for function in both():
        with pytest.raises(RuntimeError, match=r"\w"):
            function(**small_call() | change)


def test_a_second_derivative_is_refused(at_any_size):
    tensors = small_call()
    x = tensors["input"].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(deform_conv2d(**tensors, padding=1).sum(), x, create_graph=True)


def test_a_zero_stride_is_refused(at_any_size):
    with pytest.raises(RuntimeError, match="stride must be at least 1"):
        deform_conv2d(**small_call(), stride=0)


@pytest.mark.parametrize(("first", "then"), [("cpu", "reference"), ("reference", "cpu")])
def test_the_backward_pass_runs_twice_and_in_any_block(without_torchvision, first, then):
    tensors = small_call()
    x = tensors["input"].requires_grad_()
    with uavkernels.backend(first):
        found, expected = (function(**tensors).sum() for function in both())
    with uavkernels.backend(then):
        for _ in range(2):
            gradients = (torch.autograd.grad(y, x, retain_graph=True) for y in (found, expected))
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ["input", "offset", "mask"])
def test_a_batch_norm_before_it_gets_the_right_gradient(at_any_size, name, layout):
    tensors = small_call(batch=1)
    tensors[name] = tensors[name].contiguous(memory_format=layout)

    def after_a_norm(function, **tensors):
        normed = torch.nn.functional.batch_norm(tensors[name], None, None, training=True)
        return function(**tensors | {name: normed})

    assert assert_same(*(partial(after_a_norm, function) for function in both()), tensors)


@pytest.mark.parametrize(("channels", "is_ours"), [(3, False), (32, True)])
def test_only_tiny_calls_are_torchvisions_and_no_samples_are_kept(channels, is_ours):
    tensors = small_call(1, channels, side=24)
    assert assert_same(*both(), tensors) == is_ours
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    ours, original = (kept_bytes(partial(function, **tensors)) for function in both())
    assert ours < 1.1 * original
