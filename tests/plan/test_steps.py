"""Each kind of step and of fusion, in a small network of its own, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from uavkernels import ops

from ..helpers import randomise
from .comparing import check_plan

pytestmark = pytest.mark.usefixtures("isa")


def behind_a_convolution(function, channels=12):
    enter = nn.Conv2d(3, channels, 3, padding=1)

    def network(images):
        results = function(4 * enter(images))
        return results if isinstance(results, list) else [results]

    return network


def table(*shape):
    return torch.arange(math.prod(shape)).view(shape).float().sin()


def tokens(x):
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def heads(x):
    return tokens(x).unflatten(2, (2, -1))


def best_tokens(x):
    best = tokens(x).amax(-1).topk(7).indices
    return [tokens(x).gather(1, best[..., None].expand(-1, -1, 12)), table(273, 4)[best]]


def sliding_maximum(x):
    x = F.pad(x, (0, 1, 0, 1), value=-math.inf)
    rows = torch.maximum(x[:, :, :-1], x[:, :, 1:])
    return torch.maximum(rows[..., :-1], rows[..., 1:])


def deformable_attention(x):
    locations = tokens(x)[:, :5].sigmoid().view(1, 5, 2, 3, 2)
    weights = heads(x)[:, 5:10, :, :3].softmax(-1)
    return ops.multi_scale_deformable_attention(heads(x), [(13, 21)], locations, weights, [3])


def changed_in_place(x):
    before = x.tanh()
    return before + x.mul_(2).relu_()


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) * x / (x * x + 1) - table(12, 1, 1),
    "broadcast": lambda x: x[:, :1] * x + x[:, :, :1] + table(21),
    "strided": lambda x: x[:, ::2, 1::3] + x[:, 1::2, ::3][:, :, :4],
    "activations": lambda x: [f(10 * x) for f in (F.relu, F.silu, F.gelu, F.sigmoid, F.tanh)],
    "huge": lambda x: [f(1e20 * x) for f in (F.silu, F.sigmoid, F.tanh)],
    "not a number": lambda x: [
        f(x * x.relu() / x.relu())
        for f in (F.relu, F.silu, lambda y: F.max_pool2d(y, 2), lambda y: y.clamp(0, 1))
    ],
    "clamp": lambda x: [x.clamp(-1, 1), x.clamp(min=0.5), x.logit(1e-2)],
    "mask": lambda x: x * (table(13, 21) > 0),
    "in place": changed_in_place,
    "same twice": lambda x: [torch.cat([x, x], 1), x, x + x],
    "nested cat": lambda x: torch.cat([torch.cat([x.relu(), x * 2], 1), x.tanh()], 1).sigmoid(),
    "cat of rows": lambda x: F.avg_pool2d(torch.cat([x, x.relu()], 2), 2),
    "cat of columns": lambda x: F.max_pool2d(torch.cat([x, x.relu()], 3), 2),
    "cat of chunks": lambda x: torch.cat([*x.chunk(2, 1), *x.chunk(3, 1)[::-1], x[:, :0]], 1),
    "stack": lambda x: torch.stack([x, x.relu()], -1),
    "pad": lambda x: [F.pad(x, (1, 2, 0, 3), value=2), F.pad(x, (-1, 2, 1, -3))],
    "pad, then max": lambda x: F.max_pool2d(F.pad(x, (3, 0, 0, 1), value=-math.inf), 2),
    "pad, then mean": lambda x: F.avg_pool2d(F.pad(x, (1, 0, 0, 1)), 2),
    "sliding maximum": sliding_maximum,
    "max of max": lambda x: F.max_pool2d(F.max_pool2d(x, 3, 2, 1), 2, ceil_mode=True),
    "max with gaps": lambda x: F.max_pool2d(F.max_pool2d(x, 2, 3), 2),
    "max of enlarged": lambda x: F.max_pool2d(F.interpolate(x, scale_factor=2.0), 3),
    "means": lambda x: [
        F.avg_pool2d(x, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (6, 10)),
        F.adaptive_avg_pool2d(x, 1),
    ],
    "resize": lambda x: [
        F.interpolate(x, size, mode="bilinear", align_corners=corners)
        for size in [(1, 1), (5, 9), (26, 50)]
        for corners in (False, True)
    ],
    "channels first": lambda x: F.max_pool2d(x.contiguous(), 2),
    "norms": lambda x: [
        F.layer_norm(tokens(x) + 3, [12], table(12), table(12)),
        F.group_norm(x, 1),
        F.group_norm(x, 3, table(12), table(12)),
        F.batch_norm(x, table(12), table(12) + 2, table(12)),
    ],
    "rows": lambda x: [f(tokens(x), -1) for f in (F.softmax, torch.sum, torch.mean, torch.amax)],
    "linear": lambda x: F.gelu(F.linear(tokens(x), table(5, 12), table(5))) + table(273, 5),
    "top k": lambda x: [*best_tokens(x), tokens(x).topk(3).values],
    "attention": lambda x: [
        ops.multi_head_attention(heads(x), heads(x.tanh()), heads(x)),
        F.scaled_dot_product_attention(*[heads(x).transpose(1, 2)] * 3),
    ],
    "deformable attention": deformable_attention,
    "large depthwise": lambda x: torch.cat(
        [x, ops.multi_kernel_depthwise_conv2d(x, [table(12, 1, 13, 13)], identity=True)], 1
    ),
    "fft attention": lambda x: torch.cat(
        [ops.fft_channel_attention(x, w, table(12), table(12)) for w in (x, x[:, :, :1, :1])], 1
    ),
    "sampling": lambda x: torch.cat([x, ops.deformable_grid_sample(x, x[:, :4])], 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_runs_on_our_kernels(name):
    check_plan(behind_a_convolution(FUNCTIONS[name]))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (torch.sin, "sin"),
        (lambda x: x.softmax(2), "_softmax"),
        (lambda x: torch.add(x, x, alpha=2), "add"),
        (lambda x: F.avg_pool2d(x, 3, 1, 1), "avg_pool2d"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu"),
        (lambda x: F.interpolate(x, (20, 30)), "upsample_nearest2d"),
        (lambda x: F.conv2d(x, table(4, 12, 3, 3), dilation=2), "convolution"),
        (lambda x: F.conv2d(x, table(12, 4, 3, 3), groups=3), "convolution"),
        (lambda x: F.conv2d(x, x[:, :, :2, :2]), "convolution"),
        (lambda x: x.max(1, keepdim=True).values, "max"),
    ],
)
def test_any_other_op_runs_in_torch(function, op):
    network = behind_a_convolution(lambda x: torch.cat([function(x).relu()] * 2, 1))
    check_plan(network, in_torch=[f"aten.{op}"])


def test_other_types_pass_between_steps_in_torch():
    network = behind_a_convolution(lambda x: x * (x > 0) + x.argmax(1, keepdim=True))
    check_plan(network, in_torch=["aten.gt", "aten.mul", "aten.argmax", "aten.add"])


@settings(max_examples=30)
@given(
    size=st.tuples(st.integers(1, 30), st.integers(1, 40)),
    inputs=st.sampled_from([1, 3, 8, 12, 16, 33]),
    outputs=st.sampled_from([1, 4, 8, 16, 23, 72, "depthwise"]),
    kernel=st.sampled_from([1, 2, 3, 3, 3, 5, 7]),
    stride=st.sampled_from([1, 1, 2]),
    pad=st.sampled_from([(0, 0, 0, 0), (0, 0, 0, 0), (0, 1, 0, 1), (2, 0, 1, 0)]),
    epilogue=st.lists(st.sampled_from(["norm", "silu", "relu", "scale", "add"]), max_size=4),
)
def test_convolutions_of_random_shapes(size, inputs, outputs, kernel, stride, pad, epilogue):
    groups = 1
    if outputs == "depthwise":
        outputs, groups, kernel = inputs, inputs, max(3, kernel | 1)
    conv, other = (
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups) for _ in range(2)
    )
    norm = randomise(nn.BatchNorm2d(outputs)).eval()

    def function(x):
        x = x[:, 1:].contiguous(memory_format=torch.channels_last)
        skip, y = other(F.pad(x, pad)), conv(F.pad(x, pad))
        steps = {"norm": norm, "silu": F.silu, "relu": F.relu, "add": lambda y: skip + y}
        for name in epilogue:
            y = steps.get(name, lambda y: 1.5 * y + 0.25)(y)
        return torch.cat([y, skip], 1)

    check_plan(behind_a_convolution(function, inputs + 1), size)


@pytest.mark.parametrize("size", [(12, 20), (36, 44)])
def test_winograd_with_weights_beyond_the_cache(size):
    torch.set_num_threads(2)
    check_plan(behind_a_convolution(nn.Conv2d(136, 72, 3, padding=1), 136), size)


def test_neighbours_fold_into_the_convolutions():
    first, second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 2)
    norm = randomise(nn.BatchNorm2d(8)).eval()

    def network(images):
        scaled = (F.pad(images, (0, 3, 0, 2)) - table(3, 1, 1)) / (2 + table(3, 1, 1))
        x = F.silu(norm(first(scaled)))
        y = x + 2 * second(F.pad(x, (0, 1, 0, 1))).relu()
        return [torch.cat([x, y], 1).permute(0, 2, 3, 1)]

    assert check_plan(network).kernel_calls == 3  # The pixels' scaling is the third.


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("reused", [False, True])
def test_a_convolution_moves_before_an_enlargement_that_nothing_else_reads(mode, reused):
    conv = nn.Conv2d(24, 5, 1)

    def function(x):
        large = F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0, mode=mode)
        mixed = F.silu(conv(torch.cat([large, x], 1)))
        return [mixed, large] if reused else mixed

    check_plan(behind_a_convolution(function), (12, 20))
