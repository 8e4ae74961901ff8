"""Makes a workload of any shape for each op on maps. A shape is (C, H, W), without the batch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels import ops
from uavkernels.errors import InputError
from uavkernels.ops.convolution import ACTIVATIONS
from uavkernels.ops.convolution import gpu as convolution_gpu
from uavkernels.ops.depthwise import gpu as depthwise_gpu
from uavkernels.ops.depthwise import reference as depthwise_reference
from uavkernels.ops.fft_attention import gpu as fft_attention_gpu
from uavkernels.ops.grid_sample import gpu as grid_sample_gpu
from uavkernels.workloads import by_hand, published
from uavkernels.workloads.workload import Workload, crossed


def depthwise(
    shape: Sequence[int],
    kernels: Sequence[tuple[int, int]] = ((3, 3), (5, 5), (7, 7)),
    dilations: Sequence[int] | None = None,
    identity: bool = False,
) -> Workload:
    channels, height, width = shape
    count, steps = len(kernels), list(dilations or [1] * len(kernels))
    if len(steps) != count:
        raise InputError(f"there are {count} kernels, but {len(steps)} dilations")
    for kernel in kernels:
        if math.prod(kernel) % 2 == 0:
            raise InputError(f"kernels must have odd sides, not {crossed(kernel)}")

    def draw(batch: int) -> list[Tensor]:
        weights = [torch.randn(channels, 1, h, w) / (h * w) ** 0.5 for h, w in kernels]
        biases = [torch.randn(channels) for _ in kernels]
        return [torch.randn(batch, *shape), *weights, *biases]

    def call(op: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return op(x, parameters[:count], parameters[count:], dilations=steps, identity=identity)

    branches = list(zip(kernels, steps, strict=True))
    rows, columns = (max((k[axis] - 1) * step + 1 for k, step in branches) for axis in (0, 1))
    names = [crossed(k) if step == 1 else f"{crossed(k)} dilated {step}" for k, step in branches]
    if identity:
        names.append("identity")
    return Workload(
        "multi_kernel_depthwise_conv2d",
        f"{'+'.join(names)}, {crossed(shape)}",
        draw,
        partial(call, ops.multi_kernel_depthwise_conv2d),
        partial(call, depthwise_reference.multi_kernel_depthwise_conv2d),
        (partial(call, by_hand.merged_convolution), partial(call, by_hand.merged_by_rfft2)),
        gpu_backends=depthwise_gpu.BACKENDS,
        shared_numbers=count * channels * rows * columns,
        numbers=channels * (height + rows) * (width + columns),
        products=math.prod(shape) * max(rows * columns, sum(map(math.prod, kernels))),
    )


def fft_attention(shape: Sequence[int], per_channel: bool = False) -> Workload:
    channels = shape[0]

    def draw(batch: int) -> list[Tensor]:
        x, value = torch.randn(2, batch, *shape)
        scales = torch.randn(channels), torch.randn(channels)
        if per_channel:
            return [x, torch.randn(batch, channels, 1, 1), *scales]
        return [x, torch.randn(batch, *shape), *scales, value]

    def run(*inputs: Tensor) -> Tensor:
        return ops.fft_channel_attention(*inputs[:4], value=None if per_channel else inputs[4])

    return Workload(
        "fft_channel_attention",
        f"{'per channel' if per_channel else 'full mask'}, {crossed(shape)}",
        draw,
        run,
        published.fft_attention,
        gpu_backends=fft_attention_gpu.BACKENDS,
        numbers=2 * math.prod(shape),
        products=100 * math.prod(shape),
    )


def grid_sample(shape: Sequence[int], groups: int = 1) -> Workload:
    channels, *size = shape
    if channels % groups:
        raise InputError(f"groups ({groups}) must divide the channels ({channels})")
    if min(size) < 2:  # PyTorch's grid cannot point beside a map that is one pixel across.
        raise InputError(f"the map must be at least 2x2, not {crossed(size)}")

    def draw(batch: int) -> list[Tensor]:
        return [torch.randn(batch, count, *size) for count in (channels, 2 * groups, 1)]

    return Workload(
        "deformable_grid_sample",
        f"gated in groups of {channels // groups}, {crossed(shape)}",
        draw,
        ops.deformable_grid_sample,
        published.gated_sample,
        positions=(1,),
        gpu_backends=grid_sample_gpu.BACKENDS,
        numbers=(channels + 2 * groups) * math.prod(size),
        products=4 * math.prod(shape),
    )


def convolution(
    shape: Sequence[int],
    kernels: Sequence[tuple[int, int]] = ((3, 3),),
    outputs: int | None = None,
    stride: int = 1,
    activation: str = "silu",
) -> Workload:
    """Make a dense convolution with one kernel, padded by half its shorter side."""
    if len(kernels) != 1:
        raise InputError(f"a convolution has one kernel, not {len(kernels)}")
    name = None if activation == "none" else activation
    if name not in ACTIVATIONS:
        raise InputError(f"the activation must be relu, silu or none, not {activation!r}")
    (channels, *size), kernel = shape, kernels[0]
    count, padding, taps = outputs or channels, min(kernel) // 2, channels * math.prod(kernel)
    sides = [(side + 2 * padding - k) // stride + 1 for side, k in zip(size, kernel, strict=True)]
    if min(sides) < 1:
        raise InputError(f"a {crossed(kernel)} kernel does not fit a {crossed(size)} map")

    def draw(batch: int) -> list[Tensor]:
        weight = torch.randn(count, channels, *kernel) / taps**0.5
        return [torch.randn(batch, *shape), weight, torch.randn(count)]

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ACTIVATIONS[name](F.conv2d(x, weight, bias, stride, padding))

    return Workload(
        "fused_conv2d",
        f"{crossed(kernel)} to {count}, stride {stride}, {crossed(shape)}",
        draw,
        partial(ops.fused_conv2d, stride=stride, padding=padding, activation=name),
        plain,
        gpu_backends=convolution_gpu.BACKENDS,
        shared_numbers=count * taps,
        # In float64, torch copies out every window.
        numbers=math.prod(shape) + (count + taps // 8) * math.prod(sides),
        products=count * taps * math.prod(sides),
    )
