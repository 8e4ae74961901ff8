"""The kernels that train plain layers, against PyTorch in float64, on every instruction set."""

import pytest
import torch
import torch.nn.functional as F

import uavkernels
from uavkernels.ops import extension, training
from uavkernels.ops.convolution import ACTIVATIONS

LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "contiguous": lambda x: x.contiguous(),
    "a window": lambda x: F.pad(x.movedim(1, 3), (1, 2, 1, 0, 0, 1), value=torch.nan)[
        :, :-1, 1:, 1:-2
    ].movedim(3, 1),
}


@pytest.fixture(
    autouse=True,
    params=[isa for isa in extension.instruction_sets if isa.supported],
    ids=lambda isa: isa.name,
)
def _each_instruction_set(request, monkeypatch):
    """New tensors start as NaN, so that a place that no kernel writes shows."""
    monkeypatch.setattr(extension, "kernels", request.param)
    threads = torch.get_num_threads()
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")
    torch.set_num_threads(threads)


def assert_same(ours, theirs, inputs, layout=LAYOUTS["contiguous"], tolerance=2e-5):
    own = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    found, expected = ours(*own), theirs(*exact)
    grad = layout(torch.randn(found.shape))
    results = found, *torch.autograd.grad(found, own, grad)
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for result, truth in zip(results, wanted, strict=True):
        assert result.shape == truth.shape
        assert (result - truth).abs().max() <= tolerance * truth.abs().max()


@pytest.mark.parametrize(
    "geometry", [(1, 1, 0), (2, 1, 0), (3, 1, 1), (3, 2, 1), (5, 1, 4)], ids=str
)
@pytest.mark.parametrize(
    ("shape", "outputs", "layout", "threads"),
    [
        ((2, 3, 31, 30), 16, "channels last", 2),
        ((1, 40, 32, 33), 35, "channels last", 1),
        ((3, 21, 7, 10), 70, "a window", 3),
        ((2, 1, 2, 5), 1, "contiguous", 1),
    ],
)
def test_a_convolution_and_its_gradients(geometry, shape, outputs, layout, threads):
    (side, *steps), arrange = geometry, LAYOUTS[layout]
    torch.set_num_threads(threads)
    assert training.has_input_gradient(*geometry)
    assert_same(
        lambda *tensors: training.conv2d(*tensors, *steps),
        lambda *tensors: F.conv2d(*tensors, *steps),
        [
            arrange(torch.randn(shape)),
            arrange(torch.randn(outputs, shape[1], side, side)),
            torch.randn(outputs),
        ],
        arrange,
    )


@pytest.mark.parametrize(
    ("shape", "outputs", "layout", "threads"),
    [((3, 25, 19, 43), 50, "a window", 3), ((30, 70, 7, 6), 24, "channels last", 4)],
)
def test_the_gradients_by_winograd_at_ragged_sizes(shape, outputs, layout, threads):
    torch.set_num_threads(threads)
    x = LAYOUTS[layout](1 + torch.randn(shape))
    assert_same(
        lambda *tensors: training.conv2d(*tensors, 1, 1),
        lambda *tensors: F.conv2d(*tensors, 1, 1),
        [x, torch.randn(outputs, shape[1], 3, 3), torch.randn(outputs)],
        LAYOUTS[layout],
    )


@pytest.mark.parametrize(
    "method",
    [
        ("bilinear", False, False),
        ("bilinear", True, False),
        ("bilinear", False, True),
        ("nearest", None, False),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "size", "layout"),
    [
        ((2, 3, 12, 30), (6, 15), "channels last"),
        ((1, 37, 5, 1), (11, 4), "a window"),
        ((2, 1, 23, 2), (1, 2), "contiguous"),
    ],
)
def test_interpolating_and_its_gradient(method, shape, size, layout):
    mode, align_corners, antialias = method
    assert_same(
        lambda x: training.interpolate(x, size, *method),
        lambda x: F.interpolate(x, size, None, mode, align_corners, antialias=antialias),
        [LAYOUTS[layout](torch.randn(shape))],
        LAYOUTS[layout],
    )


def test_halving_a_map_of_one_pixel():
    assert_same(
        lambda *tensors: training.conv2d(*tensors, None, 2, 1),
        lambda *tensors: F.conv2d(*tensors, None, 2, 1),
        [torch.randn(2, 5, 1, 1), torch.randn(4, 5, 3, 3)],
    )


@pytest.mark.parametrize(("shape", "outputs"), [((2, 99, 70), 3), ((5,), 20), ((9, 1), 130)])
def test_a_linear_map_by_a_slice_of_a_weight(shape, outputs):
    weight = torch.randn(outputs, shape[-1] + 3)[:, : shape[-1]]
    assert_same(training.linear, F.linear, [torch.randn(shape), weight, torch.randn(outputs)])


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(
    ("shape", "layout", "is_scaled"),
    [
        ((2, 40, 23, 19), "channels last", True),
        ((3, 5, 4, 1), "a window", False),
        ((1, 16, 2, 3), "contiguous", False),
    ],
)
def test_batch_norm_and_its_gradients_and_statistics(activation, shape, layout, is_scaled):
    channels, arrange = shape[1], LAYOUTS[layout]
    running = torch.randn(channels), torch.rand(channels)
    exact = [tensor.double() for tensor in running]

    def ours(x, weight, bias, scale=None, shift=None):
        return training.batch_norm(x, weight, bias, running, 0.3, 0.01, activation, (scale, shift))

    def theirs(x, weight, bias, scale=1, shift=0):
        normalised = F.batch_norm(x.contiguous(), *exact, weight, bias, True, 0.3, 0.01)
        return ACTIVATIONS[activation](normalised).contiguous() * scale + shift

    inputs = [arrange(30 + torch.randn(shape)), torch.randn(channels), torch.randn(channels)]
    if is_scaled:
        inputs += [torch.randn(1), torch.randn(1)]
    assert_same(ours, theirs, inputs, arrange, tolerance=1e-4)
    torch.testing.assert_close(list(running), exact, check_dtype=False)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_nan_spreads_through_its_channel_alone(activation):
    x, ones = torch.randn(2, 3, 4, 4), torch.ones(3)
    x[1, 2, 3, 0] = torch.nan
    out = training.batch_norm(x, ones, ones, (ones.clone(), ones.clone()), 0.1, 0.01, activation)
    assert out.isnan().sum((0, 2, 3)).tolist() == [0, 0, 32]


def test_only_tracked_float32_calls_on_our_back_end_are_suited():
    x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    assert training.is_suited(x, weight)
    assert not training.is_suited(x, weight.detach())
    assert not training.is_suited(x.double(), weight.double())
    for context in (
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: uavkernels.backend("reference"),
    ):
        with context():
            assert not training.is_suited(x, weight)


@pytest.mark.parametrize("threads", [1, 3])
def test_orthogonalising_equals_the_reference(threads):
    torch.set_num_threads(threads)
    stacks = [torch.randn(4, 70, 9), torch.randn(1, 21, 130), torch.randn(2, 40, 33).mT]
    expected = training.orthogonalise([stack.double() for stack in stacks])
    found = training.orthogonalise(stacks)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4, check_dtype=False)


def test_a_second_derivative_is_refused():
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(training.linear(x, x, None).sum(), x, create_graph=True)
