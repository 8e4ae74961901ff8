"""The op's formula in plain PyTorch, which the tests and self-checks compare with."""

import torch
from torch import Tensor

from uavkernels.ops.formula import sample_bilinear


def deformable_grid_sample(
    x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None
) -> Tensor:
    batch, channels, height, width = x.shape
    groups = offsets.shape[1] // 2
    dx, dy = offsets.reshape(batch * groups, 2, height, width).unbind(1)
    columns = torch.arange(width, device=x.device)
    rows = torch.arange(height, device=x.device)[:, None]
    maps = x.reshape(batch * groups, channels // groups, height, width)
    out = sample_bilinear(maps, columns + dx, rows + dy).reshape(x.shape)
    if gate is not None:
        out = gate * out
    return out if add_to is None else out + add_to
