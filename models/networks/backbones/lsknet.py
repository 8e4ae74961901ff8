"""LSKNet-T (Li et al., 2023), in which each pixel chooses between a large and a larger kernel."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from uavkernels.models.networks.backbones.stages import PixelNorm, run_stages
from uavkernels.models.networks.layers.conv import ConvNorm, concatenate
from uavkernels.nn import MultiKernelDepthwiseConv2d

FIRST_BRANCH_SCALE = 0.01


class KernelSelection(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.near = MultiKernelDepthwiseConv2d(channels, [5])
        self.far = MultiKernelDepthwiseConv2d(channels, [7], dilations=[3])
        self.narrow_near = nn.Conv2d(channels, channels // 2, 1)
        self.narrow_far = nn.Conv2d(channels, channels // 2, 1)
        self.choose = nn.Conv2d(2, 2, 7, padding=3)
        self.widen = nn.Conv2d(channels // 2, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        near, far = self.narrow_near(near), self.narrow_far(self.far(near))
        both = concatenate(near, far)
        summary = concatenate(both.mean(1, keepdim=True), both.amax(1, keepdim=True))
        near_share, far_share = self.choose(summary).sigmoid().chunk(2, dim=1)
        return x * self.widen(near_share * near + far_share * far)


class LSKBlock(nn.Module):
    def __init__(self, channels: int, mlp_ratio: int) -> None:
        super().__init__()
        hidden = mlp_ratio * channels
        self.norm = nn.BatchNorm2d(channels)
        self.select = nn.Sequential(
            nn.Conv2d(channels, channels, 1),
            nn.GELU(),
            KernelSelection(channels),
            nn.Conv2d(channels, channels, 1),
        )
        self.mlp = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, hidden, 1),
            MultiKernelDepthwiseConv2d(hidden, [3]),
            nn.GELU(),
            nn.Conv2d(hidden, channels, 1),
        )
        self.select_scale, self.mlp_scale = (
            nn.Parameter(torch.full((channels,), FIRST_BRANCH_SCALE)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.select_scale[:, None, None] * (normed + self.select(normed))
        return x + self.mlp_scale[:, None, None] * self.mlp(x)


class LSKNet(nn.Module):
    widths = (32, 64, 160, 256)

    def __init__(self) -> None:
        super().__init__()
        entries = [ConvNorm(3, self.widths[0], 7, 4, nn.Identity)]
        entries += [ConvNorm(*pair, 3, 2, nn.Identity) for pair in pairwise(self.widths)]
        self.stages = nn.ModuleList(
            nn.Sequential(
                entry, *(LSKBlock(width, mlp_ratio) for _ in range(depth)), PixelNorm(width)
            )
            for entry, width, depth, mlp_ratio in zip(
                entries, self.widths, (3, 3, 5, 2), (8, 8, 4, 4), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        return run_stages(self.stages, images)
