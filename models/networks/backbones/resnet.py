"""ResNet-18-vd, the baseline's backbone."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.backbones.stages import run_stages
from uavkernels.models.networks.layers.conv import ConvNorm

Layer = Callable[[int], nn.Module]


def _plain_layer(channels: int) -> nn.Module:
    return ConvNorm(channels, channels, 3, 1, nn.Identity)


class BasicBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, second: Layer, stride: int = 1, project: bool = False
    ) -> None:
        super().__init__()
        self.main = nn.Sequential(ConvNorm(inputs, outputs, 3, stride, nn.ReLU), second(outputs))
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.AvgPool2d(stride))
        if project:
            self.shortcut.append(ConvNorm(inputs, outputs, activation=nn.Identity))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.shortcut(x))


class ResNet18(nn.Module):
    """`second` builds the second layer of each block, for its number of channels."""

    def __init__(self, widths: Sequence[int], second: Layer = _plain_layer) -> None:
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
            nn.Sequential(
                BasicBlock(inputs, width, second, stride, project=True),
                BasicBlock(width, width, second),
            )
            for inputs, width, stride in zip(
                (widths[0], *widths[:-1]), widths, (1, 2, 2, 2), strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        return run_stages(self.stages, self.stem(images))
