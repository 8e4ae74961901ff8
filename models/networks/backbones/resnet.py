"""ResNet-18-vd, the baseline's backbone."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, project: bool = False) -> None:
        super().__init__()
        self.main = nn.Sequential(
            ConvNorm(inputs, outputs, 3, stride, nn.ReLU),
            ConvNorm(outputs, outputs, 3, 1, nn.Identity),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.AvgPool2d(stride))
        if project:
            self.shortcut.append(ConvNorm(inputs, outputs, activation=nn.Identity))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = widths
        narrow = widths[0] // 2
        self.stem = nn.Sequential(
            ConvNorm(3, narrow, 3, 2, nn.ReLU),
            ConvNorm(narrow, narrow, 3, 1, nn.ReLU),
            ConvNorm(narrow, widths[0], 3, 1, nn.ReLU),
            nn.MaxPool2d(3, 2, 1),
        )
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(inputs, width, stride, project=True), BasicBlock(width, width))
            for inputs, width, stride in zip(
                (widths[0], *widths[:-1]), widths, (1, 2, 2, 2), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
