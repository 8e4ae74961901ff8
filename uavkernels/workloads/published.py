"""Each op as its users write it in eager PyTorch: in the data's own type wherever that is exact.

The references are slower than these, as they widen everything and pad the maps they sample.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.fft_attention.reference import fft_channel_attention


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def fft_attention(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None = None
) -> Tensor:
    """Run the formula with its FFT in float32, because cuFFT has no bfloat16."""
    source = widened(x if value is None else value)
    return fft_channel_attention(x, weight, alpha, beta, source).to(x.dtype)


def _sample(maps: Tensor, grid: Tensor, align_corners: bool) -> Tensor:
    """Sample in float32, as autocast does. A half-precision grid is off by tenths of a pixel."""
    return F.grid_sample(widened(maps), grid, align_corners=align_corners).to(maps.dtype)


def gated_sample(x: Tensor, offsets: Tensor, gate: Tensor) -> Tensor:
    height, width = x.shape[2:]
    axes = (torch.linspace(-1, 1, side, device=x.device) for side in (width, height))
    columns, rows = torch.meshgrid(*axes, indexing="xy")
    dx, dy = offsets.reshape(-1, 2, height, width).unbind(1)
    grid = torch.stack([columns + dx * (2 / (width - 1)), rows + dy * (2 / (height - 1))], dim=-1)
    return gate * _sample(x.reshape(len(grid), -1, height, width), grid, True).reshape(x.shape)


def deformable_attention(
    value: Tensor,
    shapes: Sequence[tuple[int, int]],
    locations: Tensor,
    weights: Tensor,
    points: list[int],
) -> Tensor:
    maps = value.permute(0, 2, 3, 1).split([h * w for h, w in shapes], dim=3)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(points, dim=2)
    samples = [
        _sample(level.flatten(0, 1).unflatten(2, shape).contiguous(), grid, False)
        for level, shape, grid in zip(maps, shapes, grids, strict=True)
    ]
    out = (torch.cat(samples, dim=-1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return out.view(len(value), -1, weights.shape[1]).mT


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return ((query * query.shape[3] ** -0.5) @ key.mT).softmax(-1) @ value


def sliced_attention(core: Callable[..., Tensor], heads: int, *inputs: Tensor) -> Tensor:
    x, qkv, qkv_bias, out, out_bias, position = inputs
    width = x.shape[2]
    query, key, value = (
        F.linear(x, qkv[i, :width, :width], qkv_bias[i, :width]).unflatten(2, (heads, -1))
        for i in range(3)
    )
    shift = position[:, None, : width // heads]
    by_head = (tokens.transpose(1, 2) for tokens in (query + shift, key + shift, value))
    return F.linear(
        core(*by_head).transpose(1, 2).flatten(2), out[:width, :width], out_bias[:width]
    )
