"""BatchNorm's kernels as the GPU dispatcher sees them."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.convolution.activations import NAMES
from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.matrices import WIDEST_VECTOR, alignment, as_map, pixel_matrix
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)


def tile_width(channels: int) -> int:
    """Return the channels in a tile: as many as leave little of the last tile empty."""
    if channels <= 16:
        return 16
    return 32 if channels % 64 else 64


def route(backend: str, x: Tensor, *others: Any) -> str:
    channels, activation = x.shape[1], NAMES[others[-1]] or "no activation"
    return f"tiles of {tile_width(channels)}, {alignment(channels)}, {activation}"


def probe(
    draw: Draw,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *options: Any,
) -> tuple[Any, ...]:
    channels = tile_width(x.shape[1]) - (x.shape[1] % WIDEST_VECTOR > 0)
    affine = [None if like is None else draw(like, 1) for like in (scale, shift)]
    small = (1 + draw(x, 2, channels, 9, 19)).to(memory_format=torch.channels_last)
    return small, draw(weight, channels), draw(bias, channels), *affine, *options


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    def example(channels: int, activation: str | None, affine: Tensor | None) -> tuple[Any, ...]:
        x, vector = data(2, channels, 80, 80, memory_format=torch.channels_last), exact(channels)
        return x, vector, vector, affine, affine, 1e-5, NAMES.index(activation)

    return [example(64, "silu", None), example(96, "relu", exact(1)), example(3, None, None)]


def statistics(x: Tensor, *_: Any) -> Tensor:
    """Return each channel's mean and unbiased variance, as (2, C)."""
    return torch.stack(torch.var_mean(x.float(), (0, 2, 3))[::-1])


def forward(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor]:
    layer = weight.contiguous(), bias.contiguous(), scale, shift
    out, moments = load("gpu_batch_norm", backend).forward(pixel_matrix(x), layer, eps, activation)
    return as_map(out, x), moments


def backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: int,
    moments: Tensor,
) -> list[Tensor]:
    layer = weight.contiguous(), bias.contiguous(), scale
    by_x, *others = load("gpu_batch_norm", backend).backward(
        pixel_matrix(grad), pixel_matrix(x), moments, layer, eps, activation
    )
    return [as_map(by_x, x), *others]
