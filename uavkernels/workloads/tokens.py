"""Makes a workload of any shape for each op on tokens. A shape leaves out the batch."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels import ops
from uavkernels.errors import InputError
from uavkernels.ops.attention import gpu as attention_gpu
from uavkernels.ops.deformable_attention import gpu as deformable_attention_gpu
from uavkernels.workloads import by_hand, published
from uavkernels.workloads.workload import Function, Workload, crossed


def deformable_attention(
    shape: Sequence[int],
    levels: Sequence[tuple[int, int]] = ((80, 80), (40, 40), (20, 20)),
    points: Sequence[int] = (4,),
) -> Workload:
    """Make the op for (Q, heads, D). A single count of points holds for every level."""
    queries, heads, width = shape
    counts = list(points) * len(levels) if len(points) == 1 else list(points)
    if len(counts) != len(levels):
        raise InputError(f"there are {len(levels)} levels, but {len(counts)} counts of points")
    pixels, samples = sum(map(math.prod, levels)), queries * heads * sum(counts)

    def draw(batch: int) -> list[Tensor]:
        value = torch.randn(batch, pixels, heads, width)
        weights = torch.randn(batch, queries, heads, sum(counts)).softmax(-1)
        return [value, torch.rand(*weights.shape, 2), weights]

    def call(op: Function, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return op(value, list(levels), locations, weights, counts)

    return Workload(
        "multi_scale_deformable_attention",
        f"{queries} queries, {heads} heads of {width}, points {'+'.join(map(str, counts))} "
        f"on {'+'.join(map(crossed, levels))}",
        draw,
        partial(call, ops.multi_scale_deformable_attention),
        partial(call, published.deformable_attention),
        has_layouts=False,
        positions=(1,),
        gpu_backends=deformable_attention_gpu.BACKENDS,
        numbers=pixels * heads * width + samples * (width + 12) // 4,
        products=4 * samples * width,
    )


def attention(shape: Sequence[int], keys: int | None = None) -> Workload:
    """Make the op for (N, heads, D), by default with as many keys as queries."""
    queries, heads, width = shape
    count = keys or queries

    def draw(batch: int) -> list[Tensor]:
        return [torch.randn(batch, tokens, heads, width) for tokens in (queries, count, count)]

    def call(core: Function, *inputs: Tensor) -> Tensor:
        return core(*(tokens.transpose(1, 2) for tokens in inputs)).transpose(1, 2)

    return Workload(
        "multi_head_attention",
        f"{queries} queries, {count} keys, {heads} heads of {width}",
        draw,
        ops.multi_head_attention,
        partial(call, published.attention),
        (partial(call, by_hand.fused_attention),),
        has_layouts=False,
        gpu_backends=attention_gpu.BACKENDS,
        numbers=heads * ((queries + 2 * count) * width + queries * count // 4),
        products=2 * queries * count * heads * width,
    )


def _checked_full_width(full_width: int | None, used: int) -> int:
    if full_width is not None and full_width < used:
        raise InputError(f"the full width ({full_width}) is less than the {used} that are used")
    return full_width or used


def sliced_attention(
    shape: Sequence[int], heads: int = 8, full_width: int | None = None
) -> Workload:
    """Make the op for (N, e), whose weights are by default no wider than the tokens."""
    tokens, width = shape
    full = _checked_full_width(full_width, width)
    if width % heads:
        raise InputError(f"heads ({heads}) must divide the width ({width})")

    def draw(batch: int) -> list[Tensor]:
        shapes = [(3, full, full), (3, full), (full, full), (full,), (tokens, full)]
        x = torch.randn(batch, tokens, width)
        return [x, *(torch.randn(each) / width**0.5 for each in shapes)]

    def run(
        x: Tensor, qkv: Tensor, qkv_bias: Tensor, out: Tensor, out_bias: Tensor, position: Tensor
    ) -> Tensor:
        return ops.sliced_attention(x, qkv, qkv_bias, out, out_bias, heads, position=position)

    return Workload(
        "sliced_attention",
        f"{tokens} tokens, e={width}, {heads} heads",
        draw,
        run,
        partial(published.sliced_attention, published.attention, heads),
        (partial(published.sliced_attention, by_hand.fused_attention, heads),),
        has_layouts=False,
        gpu_backends=attention_gpu.BACKENDS,
        shared_numbers=(4 * full + tokens) * full,
        numbers=2 * tokens * width + heads * tokens**2 // 4,
        products=tokens * width * (4 * width + 2 * tokens),
    )


def sliced_linear(
    shape: Sequence[int], outputs: int | None = None, full_width: int | None = None
) -> Workload:
    """Make the op for (N, e), by default with e outputs."""
    tokens, width = shape
    count = outputs or width
    rows, columns = _checked_full_width(full_width, count), _checked_full_width(full_width, width)

    def draw(batch: int) -> list[Tensor]:
        weight = torch.randn(rows, columns) / width**0.5
        return [torch.randn(batch, tokens, width), weight, torch.randn(rows)]

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight[:count, :width], bias[:count])

    return Workload(
        "sliced_linear",
        f"{tokens} tokens, e={width} to {count}",
        draw,
        partial(ops.sliced_linear, out_features=count),
        plain,
        has_layouts=False,
        shared_numbers=rows * columns,
        numbers=tokens * (width + count),
        products=tokens * width * count,
    )


def sliced_layer_norm(shape: Sequence[int], full_width: int | None = None) -> Workload:
    """Make the op for (N, e)."""
    tokens, width = shape
    full = _checked_full_width(full_width, width)

    def draw(batch: int) -> list[Tensor]:
        return [torch.randn(batch, tokens, width), torch.randn(full), torch.randn(full)]

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, (width,), weight[:width], bias[:width])

    return Workload(
        "sliced_layer_norm",
        f"{tokens} tokens, e={width}",
        draw,
        ops.sliced_layer_norm,
        plain,
        has_layouts=False,
        shared_numbers=2 * full,
        numbers=tokens * width,
        products=4 * tokens * width,
    )
