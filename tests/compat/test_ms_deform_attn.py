from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uavkernels.compat import MSDeformAttnFunction

from ..ops.harness import off_whole_pixels
from .comparison import assert_same, layouts, results, seeds

SHAPES, STARTS = [(4, 8), (2, 4)], [0, 32]


def ours(value, locations, weights, shapes=SHAPES, starts=STARTS):
    shapes, starts = torch.tensor(shapes), torch.tensor(starts)
    return MSDeformAttnFunction.apply(value, shapes, starts, locations, weights, 64)


def original(value, locations, weights, shapes=SHAPES, starts=STARTS):
    """Deformable DETR's formula, with the level starts that its extension heeds."""
    heads = []
    for head in range(value.shape[2]):
        total = 0
        for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
            maps = value[:, start : start + height * width, head].mT.unflatten(2, (height, width))
            grid = 2 * locations[:, :, head, level] - 1
            samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False)
            total = total + (samples * weights[:, None, :, head, level]).sum(-1)
        heads.append(total.mT)
    return torch.cat(heads, dim=2)


def small_call(batch=2, queries=3, width=5):
    return {
        "value": torch.randn(batch, 40, 2, width),
        "locations": torch.rand(batch, queries, 2, 2, 3, 2),
        "weights": torch.rand(batch, queries, 2, 2, 3),
    }


@given(data=st.data())
def test_drawn_calls_equal_the_formula(data):
    torch.manual_seed(data.draw(seeds))
    batch, queries, heads, points = (data.draw(st.integers(1, 4)) for _ in range(4))
    width = data.draw(st.sampled_from([1, 2, 7, 32]))
    side = st.integers(1, 12)
    shapes = data.draw(st.lists(st.tuples(side, side), min_size=1, max_size=4))
    gap, tokens, starts = data.draw(st.sampled_from([0, 0, 3])), 0, [0] * len(shapes)
    for level in data.draw(st.permutations(range(len(shapes)))):
        starts[level] = tokens
        tokens += shapes[level][0] * shapes[level][1] + gap
    sides = torch.tensor(shapes).flip(1)[:, None]
    size = batch, queries, heads, len(shapes), points
    tensors = {
        "value": torch.randn(batch, tokens, heads, width),
        "locations": (off_whole_pixels((sides + 3) * torch.rand(*size, 2) - 2) + 0.5) / sides,
        "weights": torch.randn(size),
    }
    tensors = {name: data.draw(layouts)(tensor) for name, tensor in tensors.items()}
    functions = (partial(function, shapes=shapes, starts=starts) for function in (ours, original))
    assert assert_same(*functions, tensors, data.draw(layouts))


@pytest.mark.parametrize("width", [1, 5])
def test_whole_pixels_and_borders(width):
    tensors = small_call(queries=50, width=width)
    # Sixteenths are exact, and are centres or edges of pixels.
    tensors["locations"] = torch.randint(-4, 21, tensors["locations"].shape) / 16
    assert_same(ours, original, tensors)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("place", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_wild_place_is_outside(width, place):
    tensors, found = small_call(width=width), []
    for number in (place, 7):
        tensors["locations"][0, 1, 0, 1, 2, 0] = number
        found.append(results(ours, tensors))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_empty_calls(width, batch, queries):
    found = results(ours, small_call(batch, queries, width))
    assert found["output"].shape == (batch, queries, 2 * width)
    assert not found["value"].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("others", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_the_values_type(dtype, others, autocast):
    tensors = {n: t.to(dtype if n == "value" else others) for n, t in small_call().items()}
    found = results(torch.autocast("cpu", enabled=autocast)(ours), tensors)
    assert [t.dtype for t in found.values()] == [dtype, dtype, others, others]
    expected = original(*(tensor.double() for tensor in tensors.values()))
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(found["output"].double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": [0, 33]}, "level 1 has 8 pixels from token 33 on"),
        ({"starts": [-1, 32]}, r"value_level_start_index\[0\]"),
        ({"starts": [0]}, "value_level_start_index must have 2"),
        ({"shapes": [(4, 8), (0, 4)]}, r"shapes\[1\]\[0\]"),
        ({"value": torch.zeros(2, 40, 10)}, "value must have shape"),
        ({"locations": torch.zeros(2, 3, 2, 6, 2)}, "sampling_locations must have shape"),
        ({"weights": torch.zeros(2, 3, 2, 3, 2)}, "attention_weights must have shape"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ours(**small_call() | change)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_it_compiles_and_traces():
    def with_lists(value, locations, weights):
        return MSDeformAttnFunction.apply(value, SHAPES, STARTS, locations, weights, 64)

    compiled = torch.compile(with_lists, fullgraph=True, backend="eager")
    traced = torch.jit.trace(ours, tuple(small_call().values()))
    assert "uavkernels::" not in str(traced.graph)
    inputs = small_call(batch=3, queries=4).values()
    for function in (compiled, traced):
        torch.testing.assert_close(function(*inputs), original(*inputs))
