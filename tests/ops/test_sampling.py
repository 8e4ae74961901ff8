"""Both deformable ops, against a gather in pixel space that shares no code with them."""

import pytest
import torch

from uavkernels import ops

from .harness import (
    LAYOUTS,
    Call,
    Recorder,
    assert_matches_reference,
    deformable_attention,
    grid_sample,
)

WILD = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 3e9]


def gather_bilinear(image, x, y):
    """(C, H, W) at positions of any one shape. At a whole pixel its derivative is right-sided."""
    height, width = image.shape[1:]
    total = 0
    for row in (y.floor().detach(), y.floor().detach() + 1):
        for column in (x.floor().detach(), x.floor().detach() + 1):
            weight_x = torch.where(column <= x, 1 - (x - column), 1 - (column - x))
            weight_y = torch.where(row <= y, 1 - (y - row), 1 - (row - y))
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = image[:, row.clamp(0, height - 1).long(), column.clamp(0, width - 1).long()]
            total = total + inside * weight_x * weight_y * pixel
    return total


def gathered_grid_sample(x, offsets, gate, add_to):
    rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    maps = x.flatten(0, 1).chunk(len(x) * offsets.shape[1] // 2)
    pairs = offsets.flatten(0, 1).split(2)
    groups = [
        gather_bilinear(m, columns + dx, rows + dy) for m, (dx, dy) in zip(maps, pairs, strict=True)
    ]
    return gate * torch.cat(groups).view(x.shape) + add_to


def assert_same_results(call, oracle):
    grad = torch.randn(call().shape)
    expected = Call(oracle, call.tensors).results(grad)
    torch.testing.assert_close(call.results(grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("offsets", ["zero", "whole", "fractional"])
@pytest.mark.parametrize("size", [(7, 9), pytest.param((20, 80), marks=pytest.mark.large), (1, 1)])
def test_grid_sample_equals_a_gather(backend, offsets, size):
    call = grid_sample((2, 6, *size))
    if offsets != "fractional":
        call.tensors["offsets"].round_().mul_(offsets == "whole")
    assert_same_results(call, gathered_grid_sample)


@pytest.mark.parametrize("on_pixel_centres", [False, True])
def test_deformable_attention_equals_a_gather(backend, on_pixel_centres):
    shapes, points = [(5, 20), (7, 3)], [4, 2]
    call = deformable_attention(1, 30, 2, 5, shapes, points)
    sides = torch.tensor([[20, 5]] * 4 + [[3, 7]] * 2)
    if on_pixel_centres:
        call.tensors["locations"].mul_(sides).floor_().add_(0.5).div_(sides)

    def oracle(value, locations, weights):
        levels = value[0].split([100, 21])
        pixels = (locations[0] * sides - 0.5).split(points, dim=2)
        heads = []
        for head in range(2):
            samples = [
                gather_bilinear(level[:, head].T.unflatten(1, shape), *at[:, head].unbind(-1))
                for level, shape, at in zip(levels, shapes, pixels, strict=True)
            ]
            heads.append((torch.cat(samples, -1) * weights[0, :, head]).sum(-1).T)
        return torch.cat(heads, -1)[None]

    assert_same_results(call, oracle)


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize(
    ("example", "name", "index"),
    [
        (grid_sample, "offsets", (0, 0, 3, 4)),
        (grid_sample, "offsets", (1, 3, 0, 0)),
        (deformable_attention, "locations", (0, 1, 2, 0, 0)),
        (deformable_attention, "locations", (1, 4, 0, 11, 1)),
    ],
)
@pytest.mark.quick(on="triton", wild=[torch.nan, 3e9], index=[(0, 0, 3, 4), (1, 4, 0, 11, 1)])
def test_a_wild_position_is_outside_the_map(backend, wild, example, name, index):
    call = example()
    grad = torch.randn(call().shape)
    call.tensors[name][index] = 1000
    outside = call.results(grad)
    assert outside[name][index] == 0
    call.tensors[name][index] = wild
    torch.testing.assert_close(call.results(grad), outside, rtol=0, atol=0)


@pytest.mark.parametrize("example", [grid_sample, deformable_attention])
@pytest.mark.parametrize("width", [19, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.quick(on="triton", width=[19], dtype=[torch.float32])
@pytest.mark.quick(on="triton", width=[32], dtype=[torch.float16])
def test_outside_deterministic_mode(backend, example, width, dtype):
    """There a GPU adds to the value's gradient atomically."""
    torch.use_deterministic_algorithms(False)
    call = example((2, 2 * width, 7, 9)) if example is grid_sample else example(width=width)
    positions = ("offsets", "locations")
    assert_matches_reference(call.map(lambda name, t: t if name in positions else t.to(dtype)))


@pytest.mark.parametrize("example", [grid_sample, deformable_attention])
def test_a_map_with_too_many_pixels_for_the_cpu_kernels_takes_the_formula(monkeypatch, example):
    monkeypatch.setattr("uavkernels.ops.grid_sample.native.MOST_SAMPLED_PIXELS", 50)
    monkeypatch.setattr("uavkernels.ops.deformable_attention.MOST_SAMPLED_PIXELS", 50)
    with Recorder() as recorder:
        assert_matches_reference(example())
    assert not recorder.calls


def test_eighty_groups(backend):
    assert_matches_reference(grid_sample((2, 80, 5, 6), groups=80))


def test_one_wide_group_is_split_between_threads(backend):
    assert_matches_reference(grid_sample((1, 70, 5, 6), groups=1))


@pytest.mark.large
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "cropped"])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (4, 2), (12, 3), (70, 2)])
def test_few_and_many_channels_on_three_threads(backend, monkeypatch, layout, channels, groups):
    """On a CPU, these take each way of sampling, over several spans of samples."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    lay_out = LAYOUTS.get(layout, lambda tensor: tensor.repeat(1, 1, 1, 2)[..., :23])
    call = grid_sample((1, channels, 19, 23), groups)
    assert_matches_reference(
        call.map(lambda _, t: lay_out(t)), grad=lay_out(torch.randn(1, channels, 19, 23))
    )


@pytest.mark.parametrize("width", [1, 4, 7, 24, 130])
@pytest.mark.quick(on="triton", width=[1, 130])
def test_head_widths(backend, width):
    assert_matches_reference(deformable_attention(width=width))
    assert_matches_reference(grid_sample((1, 2 * width, 4, 5)))


@pytest.mark.large
def test_batch_times_heads_over_65535(backend):
    assert_matches_reference(deformable_attention(260, 1, 256, 1, [(2, 2)], [1]))


@pytest.mark.parametrize("arguments", [{"queries": 0}, {"points": (0, 0, 0)}, {"width": 0}])
def test_empty_attention(backend, arguments):
    call = deformable_attention(**arguments)
    assert not call().any()
    assert_matches_reference(call)


@pytest.mark.parametrize("channels", [0, 3, 8])
def test_offsets_must_pair_up_and_divide_the_channels(channels):
    with pytest.raises(ValueError, match="offsets must have 2G channels"):
        ops.deformable_grid_sample(torch.ones(1, 6, 2, 2), torch.ones(1, channels, 2, 2))


@pytest.mark.parametrize(
    ("shapes", "points", "message"),
    [
        ([(2, 2)], [3], "shapes hold 4 pixels, but value has 6"),
        ([(2, 3)], [2], "points add up to 2, but locations has 3"),
        ([(2, 3)], [1, 2], "points must have 1 entries"),
        ([(2, 3)], 3, "points must be a list"),
        ([(1, 3), (1, 3)], [4, -1], r"points\[1\] must be at least 0"),
        ([(-2, -3)], [3], r"shapes\[0\]\[0\] must be at least 1"),
        ([(2, 3, 1)], [3], r"shapes\[0\] must have 2 entries"),
        (torch.tensor([[2, 3]]), [3], "shapes must be a list"),
    ],
)
def test_bad_levels(shapes, points, message):
    value, locations = torch.ones(1, 6, 1, 2), torch.ones(1, 1, 1, 3, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.multi_scale_deformable_attention(value, shapes, locations, locations[..., 0], points)
