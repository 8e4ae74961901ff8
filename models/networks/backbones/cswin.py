"""CSWin-T (Dong et al., 2022), a transformer that attends within rows and columns of its maps."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.backbones.stages import PixelNorm, run_stages
from uavkernels.models.networks.layers.transformer import mlp
from uavkernels.nn import MultiKernelDepthwiseConv2d

HEAD_WIDTH = 32


class StripeAttention(nn.Module):
    """Attends within stripes of `rows` rows, or with None over the whole map."""

    def __init__(self, channels: int, rows: int | None) -> None:
        super().__init__()
        self.rows = rows
        self.position = MultiKernelDepthwiseConv2d(channels, [3])

    def forward(self, qkv: Tensor) -> Tensor:
        """Take queries, keys and values as (B, H, W, 3C), and give (B, H, W, C)."""
        batch, height, width, channels = qkv.shape
        rows = min(self.rows or height, height)
        stripes = F.pad(qkv, (0, 0, 0, 0, 0, -height % rows)).reshape(-1, rows, width, channels)
        query, key, value = stripes.chunk(3, dim=-1)
        heads = (part.flatten(1, 2).unflatten(2, (-1, HEAD_WIDTH)) for part in (query, key, value))
        attended = ops.multi_head_attention(*heads).reshape(value.shape)
        attended = attended + self.position(value.movedim(3, 1)).movedim(1, 3)
        return attended.reshape(batch, -1, width, channels // 3)[:, :height]


class CSWinBlock(nn.Module):
    """Half of its heads attend along rows, and the others along columns."""

    def __init__(self, channels: int, stripe: int | None) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.across = StripeAttention(channels // 2, stripe)
        self.down = StripeAttention(channels // 2, stripe)
        self.output = nn.Linear(channels, channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), mlp(channels, 4 * channels, channels, activation=nn.GELU)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, 3)
        across, down = self.qkv(x).chunk(2, dim=-1)
        attended = self.across(across), self.down(down.transpose(1, 2)).transpose(1, 2)
        x = x + self.output(torch.cat(attended, dim=-1))
        return (x + self.mlp(x)).movedim(3, 1)


class CSWin(nn.Module):
    widths = (64, 128, 256, 512)

    def __init__(self) -> None:
        super().__init__()
        entries = [nn.Conv2d(3, self.widths[0], 7, 4, 2)]
        entries += [nn.Conv2d(*pair, 3, 2, 1) for pair in pairwise(self.widths)]
        # The third stage's stripes are 8 wide, not 7, as that divides the map of a 640x640 input.
        self.stages = nn.ModuleList(
            nn.Sequential(
                entry, PixelNorm(width), *(CSWinBlock(width, stripe) for _ in range(depth))
            )
            for entry, width, depth, stripe in zip(
                entries, self.widths, (1, 2, 21, 1), (1, 2, 8, None), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        return run_stages(self.stages, images)
