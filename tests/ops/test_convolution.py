import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import uavkernels
from uavkernels import ops
from uavkernels.nn.convolution import FusedConv2d, fuse_activation
from uavkernels.ops import extension
from uavkernels.ops.convolution import linear_by_convolution

from .conftest import ISAS
from .harness import LAYOUTS, Recorder

ACTIVATIONS = {None: nn.Identity(), "relu": nn.ReLU(), "silu": nn.SiLU()}


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", ISAS[request.param])
    with uavkernels.backend("cpu"):  # Also on the shapes that would be left to PyTorch.
        yield


def assert_right(x, weight, bias, stride, padding, activation):
    with Recorder() as recorder:
        found = ops.fused_conv2d(
            x, weight, bias, stride=stride, padding=padding, activation=activation
        )
    assert len(recorder.calls) == 1
    exact = F.conv2d(
        x.double(), weight.double(), bias if bias is None else bias.double(), stride, padding
    )
    # Winograd's form rounds about ten times as much as plain sums.
    allowed = 1e-5 * max(1, float(exact.abs().max()))
    torch.testing.assert_close(found.double(), ACTIVATIONS[activation](exact), rtol=0, atol=allowed)


@given(data=st.data())
def test_random_shapes_and_strides(isa, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    def tensor(*shape):
        return LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](torch.randn(shape))

    torch.manual_seed(draw(0, 2**16))
    if draw(0, 1):  # Large enough for Winograd's form.
        inputs, outputs, kernel, stride, padding = draw(24, 150), draw(24, 80), (3, 3), 1, 1
        x = tensor(draw(1, 2), inputs, draw(30, 37), draw(30, 37))
    else:
        inputs, outputs, kernel = draw(1, 40), draw(1, 90), (draw(1, 4), draw(1, 4))
        stride, padding = draw(1, 3), draw(0, 2)
        x = tensor(draw(1, 3), inputs, draw(4, 15), draw(4, 15))
    bias, activation = tensor(outputs) if draw(0, 1) else None, list(ACTIVATIONS)[draw(0, 2)]
    assert_right(x, tensor(outputs, inputs, *kernel), bias, stride, padding, activation)


@pytest.fixture(params=[1, 3, 16])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "shape", [(1, 512, 30, 30), (100, 24, 3, 3), (1, 24, 3, 451), (900, 24, 1, 1), (1, 24, 2, 451)]
)
def test_winograd_on_deep_tiny_and_thin_maps(isa, shape, threads):
    assert_right(torch.randn(shape), torch.randn(33, shape[1], 3, 3), None, 1, 1, "silu")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_weights_that_outweigh_the_map(isa, threads, layout):
    weight = LAYOUTS[layout](torch.randn(187, 21, 3, 5))
    assert_right(torch.randn(2, 21, 3, 4), weight, torch.randn(187), 1, 2, "relu")


@pytest.mark.parametrize("padding", [0, 3, 9])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "channel_slice"])
def test_a_stem_with_any_padding(isa, padding, layout):
    x = LAYOUTS[layout](torch.randn(2, 3, 9, 29))
    assert_right(x, torch.randn(20, 3, 7, 7), torch.randn(20), 2, padding, None)


@pytest.mark.parametrize(
    ("shape", "layout", "outputs", "side", "calls"),
    [
        ((1, 8, 10, 10), "contiguous", 16, 3, 1),
        ((1, 8, 10, 10), "channels_last", 15, 3, 0),
        ((1, 8, 10, 10), "channels_last", 16, 5, 0),
        ((4, 8, 9, 10), "channels_last", 16, 3, 0),
        ((2, 32, 4, 4), "channels_last", 16, 1, 1),
        ((2, 32, 4, 4), "contiguous", 16, 1, 0),
        ((2, 32, 4, 4), "contiguous", 32, 1, 1),
        ((31, 32, 1, 1), "channels_last", 32, 1, 0),
    ],
)
def test_shapes_that_gain_nothing_are_left_to_pytorch(shape, layout, outputs, side, calls):
    x, weight = LAYOUTS[layout](torch.randn(shape)), torch.randn(outputs, shape[1], side, side)
    with Recorder() as recorder:
        found = ops.fused_conv2d(x, weight, padding=side // 2, activation="relu")
    assert len(recorder.calls) == calls
    expected = F.conv2d(x, weight, padding=side // 2).relu()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_activations_over_their_whole_range(isa, activation):
    x = torch.cat(
        [torch.linspace(-40, 40, 999), torch.tensor([0, 1e30, -1e30, torch.inf, torch.nan])]
    )
    found = ops.fused_conv2d(x.view(1, 1, 1, -1), torch.ones(1, 1, 1, 1), activation=activation)
    expected = ACTIVATIONS[activation](x)
    torch.testing.assert_close(found.flatten(), expected, rtol=1e-5, atol=0, equal_nan=True)


def test_other_calls_are_pytorchs():
    x, weight = torch.randn(1, 3, 12, 12), torch.randn(16, 3, 3, 3)  # A shape that suits us.
    with Recorder() as recorder:
        assert ops.fused_conv2d(x, weight.clone().requires_grad_()).requires_grad
        assert ops.fused_conv2d(x.double(), weight.double()).dtype == torch.float64
        assert ops.fused_conv2d(x[:0], weight).shape == (0, 16, 10, 10)
        with torch.autocast("cpu", torch.bfloat16):
            assert ops.fused_conv2d(x, weight).dtype == torch.bfloat16
        tracked = x[None].clone().requires_grad_()
        assert torch.vmap(lambda y: ops.fused_conv2d(y, weight))(tracked).requires_grad
        with pytest.raises(RuntimeError, match="Kernel size"):
            ops.fused_conv2d(x[..., :2], weight)
    assert not recorder.calls
    compiled = torch.compile(ops.fused_conv2d, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, weight), ops.fused_conv2d(x, weight))


def test_opcheck():
    arguments = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 3, 3), torch.randn(4), 2, 1, 2
    results = torch.library.opcheck(torch.ops.uavkernels.fused_conv2d.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(4, 2, 1, 1)}, "weight must have shape"),
        ({"bias": torch.ones(3)}, "bias must have shape"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"padding": "same"}, "padding must be an int"),
        ({"activation": "gelu"}, "activation must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.fused_conv2d(torch.ones(1, 3, 2, 2), **{"weight": torch.ones(4, 3, 1, 1), **arguments})


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU()])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": 2},
        {"dilation": 2},
        {"stride": (1, 2)},
        {"padding": (0, 1)},
        {"padding": "same"},
    ],
)
@torch.no_grad()
def test_fusing_a_module_keeps_its_result(activation, options):
    conv, x = nn.Conv2d(4, 6, 3, **options), torch.randn(1, 4, 8, 8)
    fused, left = fuse_activation(conv, activation)
    torch.testing.assert_close(left(fused(x)), activation(conv(x)))
    assert isinstance(fused, FusedConv2d) == (not options)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("shape", "calls"), [((2, 301, 130), 1), ((3, 40, 9, 130), 1), ((5, 130), 0)]
)
def test_a_large_linear_map_runs_on_the_kernel(isa, shape, calls, biased):
    x, weight = torch.randn(shape).transpose(0, -2), torch.randn(133, 130)
    bias = torch.randn(133) if biased else None
    with Recorder() as recorder:
        found = linear_by_convolution(x, weight, bias)
    assert len(recorder.calls) == calls
    torch.testing.assert_close(found, F.linear(x, weight, bias), rtol=1e-5, atol=1e-4)
    assert linear_by_convolution(x.requires_grad_(), weight, bias).requires_grad
