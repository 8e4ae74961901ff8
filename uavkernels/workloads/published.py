"""Each op as its users write it in eager PyTorch: in the data's own type wherever that is exact.

The references are slower than these, as they widen everything and pad the maps they sample.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.fft_attention.reference import fft_channel_attention


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def fft_attention(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None = None
) -> Tensor:
    """cuFFT has no bfloat16."""
    source = _widened(x if value is None else value)
    return fft_channel_attention(x, weight, alpha, beta, source).to(x.dtype)


def _sample(maps: Tensor, grid: Tensor, align_corners: bool) -> Tensor:
    """Widened, as under autocast: a half-precision grid is off by tenths of a pixel."""
    return F.grid_sample(_widened(maps), grid, align_corners=align_corners).to(maps.dtype)


def gated_sample(x: Tensor, offsets: Tensor, gate: Tensor) -> Tensor:
    side = x.shape[-1]
    axis = torch.linspace(-1, 1, side, device=x.device)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)
    grid = grid + offsets.reshape(-1, 2, side, side).permute(0, 2, 3, 1) * (2 / (side - 1))
    return gate * _sample(x.reshape(len(grid), -1, side, side), grid, True).reshape(x.shape)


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
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


def sliced_attention(
    heads: int, x: Tensor, qkv: Tensor, qkv_bias: Tensor, out: Tensor, bias: Tensor, places: Tensor
) -> Tensor:
    width = x.shape[2]
    query, key, value = (
        F.linear(x, qkv[i, :width, :width], qkv_bias[i, :width]).unflatten(2, (heads, -1))
        for i in range(3)
    )
    shift = places[:, None, : width // heads]
    attended = attention(query + shift, key + shift, value).flatten(2)
    return F.linear(attended, out[:width, :width], bias[:width])
