"""The op's formula in plain PyTorch, which the tests and self-checks compare with."""

import torch
from torch import Tensor

from uavkernels.ops.formula import sample_bilinear


def multi_scale_deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, levels: list[tuple[int, int, int]]
) -> Tensor:
    batch, _, heads, channels = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w, _ in levels], dim=2)
    positions = locations.transpose(1, 2).flatten(0, 1).split([p for *_, p in levels], dim=2)
    samples = [
        sample_bilinear(level.unflatten(2, (h, w)), at[..., 0] * w - 0.5, at[..., 1] * h - 0.5)
        for level, at, (h, w, _) in zip(maps, positions, levels, strict=True)
    ]
    out = (torch.cat(samples, dim=-1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return out.reshape(batch, heads * channels, -1).transpose(1, 2).contiguous()
