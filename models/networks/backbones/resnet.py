"""ResNet-18-vd, the baseline's backbone."""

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
    widths = (64, 128, 256, 512)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            ConvNorm(3, 32, 3, 2, nn.ReLU),
            ConvNorm(32, 32, 3, 1, nn.ReLU),
            ConvNorm(32, 64, 3, 1, nn.ReLU),
            nn.MaxPool2d(3, 2, 1),
        )
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(inputs, width, stride, project=True), BasicBlock(width, width))
            for inputs, width, stride in zip(
                (64, *self.widths[:-1]), self.widths, (1, 2, 2, 2), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
