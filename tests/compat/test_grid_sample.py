from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from uavkernels.compat import grid_sample, resampling
from uavkernels.ops import extension

from ..ops.conftest import ISAS
from .comparison import assert_same, kept_bytes, layouts, seeds


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(resampling, "LEAST_ELEMENTS", 1)


def both(**options):
    options = {"align_corners": False} | options
    return partial(grid_sample, **options), partial(F.grid_sample, **options)


def small_call(batch=2):
    return {"input": torch.randn(batch, 5, 6, 7), "grid": torch.randn(batch, 4, 3, 2)}


@pytest.mark.parametrize("padding", resampling.PADDING_MODES)
@pytest.mark.parametrize("aligned", [False, True])
@settings(max_examples=20)
@given(
    shape=st.tuples(*(st.integers(1, most) for most in (3, 70, 30, 60))),
    sides=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    lay_out=st.tuples(layouts, layouts, layouts),
    seed=seeds,
)
def test_drawn_calls_equal_torchs(at_any_size, padding, aligned, shape, sides, lay_out, seed):
    torch.manual_seed(seed)
    size = torch.tensor([shape[3], shape[2]])
    pixels = (size + 1) * (0.5 + torch.randn(shape[0], *sides, 2))
    # Half the places are pixels' centres and edges, those of the border among them.
    pixels = pixels.where(torch.rand(pixels.shape) < 0.5, (2 * pixels).round() / 2)
    grid = 2 * pixels / (size - 1).clamp(min=1) - 1 if aligned else (2 * pixels + 1) / size - 1
    tensors = {"input": lay_out[0](torch.randn(shape)), "grid": lay_out[1](grid)}
    assert assert_same(*both(padding_mode=padding, align_corners=aligned), tensors, lay_out[2])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("channels", [1, 3, 37])
@pytest.mark.parametrize("sides", [(1, 1), (1, 2), (9, 1), (13, 21)], ids=str)
def test_each_way_of_sampling_on_each_instruction_set(
    at_any_size, monkeypatch, isa, threads, channels, sides
):
    monkeypatch.setattr(extension, "kernels", ISAS[isa])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensors = {"input": torch.randn(2, channels, *sides), "grid": torch.randn(2, 11, 19, 2)}
    for padding in resampling.PADDING_MODES:
        assert assert_same(*both(padding_mode=padding), tensors)


@pytest.mark.parametrize("channels", [2, 20])
def test_a_nan_pixel_spoils_only_the_samples_that_touch_it(at_any_size, channels):
    x = torch.randn(1, channels, 5, 6)
    x[..., 0, 0] = x[..., 2, 0] = x[..., -1, -1] = torch.nan
    assert assert_same(*both(), {"input": x, "grid": 3 * torch.rand(1, 20, 20, 2) - 1.5})


@pytest.mark.parametrize("channels", [2, 20])
@pytest.mark.parametrize("name", ["input", "grid"])
def test_one_input_alone_can_need_a_gradient(at_any_size, channels, name):
    tensors = {"input": torch.randn(1, channels, 6, 7), "grid": torch.randn(1, 9, 8, 2)}
    tracked = {name: tensors.pop(name)}
    assert assert_same(*(partial(function, **tensors) for function in both()), tracked)


@pytest.mark.parametrize("padding", resampling.PADDING_MODES)
@pytest.mark.parametrize("place", [torch.nan, torch.inf, -torch.inf, 1e30, -2e4])
def test_wild_places_give_what_torch_gives(at_any_size, padding, place):
    tensors = small_call()
    tensors["grid"][0, 1, 2, 0] = place
    ours, original = both(padding_mode=padding)
    torch.testing.assert_close(ours(**tensors), original(**tensors), equal_nan=True)
    grid = tensors["grid"]
    is_lost = ~grid.isfinite() if padding == "reflection" else grid.isnan() & (padding == "border")
    # Torch's own backward pass crashes at those places, which its forward pass reads as -1.
    assert_same(ours, lambda input, grid: original(input, grid.masked_fill(is_lost, -1)), tensors)
    tracked = ours(tensors["input"].requires_grad_(), grid)
    torch.testing.assert_close(tracked, original(**tensors), equal_nan=True)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_other_modes_are_torchs(at_any_size, mode):
    assert not assert_same(*both(mode=mode), small_call())


def test_volumes_and_empty_batches_are_torchs(at_any_size):
    volume = {"input": torch.randn(1, 2, 3, 4, 5), "grid": torch.randn(1, 2, 2, 2, 3)}
    assert not assert_same(*both(), volume)
    assert not assert_same(*both(), small_call(batch=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("autocast", [False, True])
def test_types_follow_torchs(at_any_size, dtype, autocast):
    functions = map(torch.autocast("cpu", enabled=autocast), both())
    tensors = {name: tensor.to(dtype) for name, tensor in small_call().items()}
    is_float32 = dtype == torch.float32 or (autocast and dtype != torch.float64)
    assert assert_same(*functions, tensors) == is_float32


@pytest.mark.parametrize(
    "change",
    [
        {"mode": "cubic"},
        {"padding_mode": "wrap"},
        {"align_corners": "yes"},
        {"grid": torch.zeros(3, 4, 3, 2)},
        {"grid": torch.zeros(2, 4, 3, 3)},
        {"grid": torch.zeros(2, 4, 2)},
        {"grid": torch.zeros(2, 4, 3, 2).double()},
        {"grid": None},
        {"input": torch.zeros(2, 5, 0, 7)},
    ],
)
def test_bad_input_gets_torchs_error(at_any_size, change):
    tensors = {name: tensor.requires_grad_() for name, tensor in small_call().items()}
    messages = []
    for function in both():
        with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
            function(**tensors | change)
        messages.append(repr(raised.value))
    assert messages[0] == messages[1]


def test_a_recorded_backward_pass_is_torchs(at_any_size):
    x, grid = (tensor.requires_grad_() for tensor in small_call().values())
    grad = torch.randn(2, 5, 4, 3, requires_grad=True)
    found, expected = (
        torch.autograd.grad(function(x, grid), [x, grid], grad, create_graph=True)
        for function in both(padding_mode="reflection", align_corners=True)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(gradient.requires_grad for gradient in found)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_recorders_and_transforms_get_torchs_function(at_any_size):
    x, grid = (tensor.requires_grad_() for tensor in small_call().values())
    expected = F.grid_sample(x, grid, align_corners=False)
    compiled = torch.compile(grid_sample, fullgraph=True, backend="eager")
    for function in (torch.jit.script(grid_sample), torch.jit.trace(grid_sample, (x, grid))):
        assert torch.equal(function(x, grid), expected)
        assert "PythonOp" not in str(function.graph)
    assert torch.equal(compiled(x, grid), expected)
    assert torch.equal(torch.vmap(grid_sample)(x[None], grid[None])[0], expected)


@pytest.mark.parametrize(("side", "is_ours"), [(8, False), (128, True)])
def test_only_tiny_calls_are_torchs_and_no_copy_is_kept(side, is_ours):
    tensors = {"input": torch.randn(1, 3, side, side), "grid": torch.randn(1, side, side, 2)}
    assert assert_same(*both(), tensors) == is_ours
    tensors["input"].requires_grad_()
    ours, original = (kept_bytes(partial(function, **tensors)) for function in both())
    assert ours == original
