"""The Triton kernels of the dense convolution and of BatchNorm, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import uavkernels
from uavkernels import ops
from uavkernels.ops import gpu_batch_norm
from uavkernels.ops.convolution import ACTIVATIONS
from uavkernels.ops.gpu.availability import why_absent

from ..ops.harness import LAYOUTS, Recorder
from .stand_ins import DEVICE, HAS_GPU, hurry_the_interpreter

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(why_absent("triton", DEVICE)), reason="no Triton"),
]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3}
if HAS_GPU:  # The interpreter miscomputes it.
    TOLERANCES[torch.bfloat16] = 1e-2
each_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    """New tensors start as NaN, so that a place that no kernel writes shows."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not HAS_GPU:
        hurry_the_interpreter(monkeypatch)
    torch.use_deterministic_algorithms(True)
    with uavkernels.backend("triton"):
        yield
    torch.use_deterministic_algorithms(False)


def assert_close(found, exact, tolerance):
    assert found.shape == exact.shape
    assert (found.cpu() - exact).abs().max() <= tolerance * max(1, exact.abs().max())


def exactly(tensor):
    return None if tensor is None else tensor.detach().cpu().double()


@each_type
@settings(max_examples=60 if HAS_GPU else 6)
@given(data=st.data())
def test_a_convolution_of_any_shape_and_layout(dtype, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def tensor(*shape):
        return LAYOUTS[draw(*LAYOUTS)](torch.randn(shape, dtype=dtype, device=DEVICE))

    inputs, outputs, activation = draw(8, 3, 24, 21), draw(8, 40, 35), draw(*ACTIVATIONS)
    kernel, stride, padding = draw(((1, 1), 1, 0), ((3, 3), 1, 1), ((2, 4), 3, 2), ((1, 1), 2, 1))
    x = tensor(draw(1, 3), inputs, draw(4, 9), draw(5, 12))
    weight, bias = tensor(outputs, inputs, *kernel), tensor(outputs) if draw(1, 1, 0) else None
    with Recorder() as recorder:
        found = ops.fused_conv2d(
            x, weight, bias, stride=stride, padding=padding, activation=activation
        )
    assert len(recorder.calls) == 1
    exact = F.conv2d(*map(exactly, (x, weight, bias)), stride, padding)
    assert_close(found, ACTIVATIONS[activation](exact), TOLERANCES[dtype])


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.filterwarnings("ignore:overflow encountered")  # In the interpreter's NumPy.
def test_activations_over_their_whole_range(activation):
    extremes = torch.tensor([0, 2.0**100, -(2.0**100), torch.nan])
    x = torch.cat([torch.arange(-40, 40, 1 / 4), extremes]).to(DEVICE).view(1, 1, 1, -1)
    found = ops.fused_conv2d(x, x.new_ones(1, 1, 1, 1), activation=activation)
    torch.testing.assert_close(found, ACTIVATIONS[activation](x), rtol=1e-5, atol=0, equal_nan=True)


def test_a_convolution_is_tf32_only_when_cudnns_are_and_then_rounds_to_the_nearest(monkeypatch):
    x, weight = (torch.randn(shape, device=DEVICE) for shape in [(2, 16, 9, 9), (32, 16, 3, 3)])
    exact = F.conv2d(exactly(x), exactly(weight))
    assert_close(ops.fused_conv2d(x, weight), exact, 1e-5)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    found = ops.fused_conv2d(x, weight).cpu()
    assert 1e-5 < (found - exact).norm() / exact.norm() < 5e-4
    assert found.norm() / exact.norm() == pytest.approx(1, abs=1e-4)


def test_a_tracked_convolution_is_pytorchs():
    x, weight = torch.randn(1, 8, 5, 5, device=DEVICE), torch.randn(8, 8, 3, 3, device=DEVICE)
    assert ops.fused_conv2d(x, weight.requires_grad_()).requires_grad


@each_type
@pytest.mark.parametrize(
    ("shape", "layout", "activation", "is_scaled"),
    [
        ((2, 64, 5, 9), "channels_last", "silu", False),
        ((3, 21, 7, 10), "channel_slice", "relu", True),
        ((1, 8, 17, 19), "channels_last", None, True),
        ((2, 3, 1, 1), "channels_last", "silu", False),
        pytest.param((8, 96, 99, 101), "channels_last", "silu", True, marks=pytest.mark.needs_gpu),
        pytest.param((4, 16, 321, 320), "channels_last", None, False, marks=pytest.mark.needs_gpu),
    ],
)
def test_batch_norm_and_its_gradients_and_statistics(dtype, shape, layout, activation, is_scaled):
    x = LAYOUTS[layout]((30 + torch.randn(shape, device=DEVICE)).to(dtype))
    sizes = [shape[1]] * 2 + [1, 1] * is_scaled
    own = [t.requires_grad_() for t in (x, *(torch.randn(n, device=DEVICE) for n in sizes))]
    exact = [exactly(tensor).requires_grad_() for tensor in own]
    running = torch.randn(shape[1], device=DEVICE), torch.rand(shape[1], device=DEVICE)
    exact_running = [exactly(tensor) for tensor in running]

    affine = tuple(own[3:]) or (None, None)
    found = gpu_batch_norm.batch_norm(*own[:3], running, 0.3, 0.01, activation, affine)
    normalised = F.batch_norm(exact[0], *exact_running, *exact[1:3], True, 0.3, 0.01)
    scale, shift = exact[3:] or (1, 0)
    expected = ACTIVATIONS[activation](normalised) * scale + shift

    grad = torch.randn_like(found)
    results = found.detach(), *torch.autograd.grad(found, own, grad)
    wanted = expected.detach(), *torch.autograd.grad(expected, exact, exactly(grad))
    for result, truth in zip(results, wanted, strict=True):
        assert_close(result, truth, max(1e-4, TOLERANCES[dtype]))
    for result, truth in zip(running, exact_running, strict=True):
        assert_close(result, truth, 1e-5)


def test_a_nan_spreads_through_its_channel_alone():
    x, ones = torch.randn(2, 5, 4, 8, device=DEVICE).movedim(3, 1), torch.ones(8, device=DEVICE)
    x[1, 2, 3, 3] = torch.nan
    found = gpu_batch_norm.batch_norm(
        x, ones, ones, (ones.clone(), ones.clone()), 0.1, 1e-5, "relu"
    )
    assert found.isnan().sum((0, 2, 3)).tolist() == [0, 0, 40, 0, 0, 0, 0, 0]
