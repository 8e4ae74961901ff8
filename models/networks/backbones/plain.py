"""A small backbone of dense 3x3 convolutions, which a CPU runs and trains near its peak."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm

PLAIN_NAME = "plain_nano"
WIDTHS, DEPTHS = (32, 48, 64, 96), (1, 2, 1)


class Residual(ConvNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, activation=nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _halve(inputs: int, outputs: int) -> nn.Module:
    return ConvNorm(inputs, outputs, 3, 2, nn.ReLU)


class PlainBackbone(nn.Module):
    """Gives maps at strides 8, 16 and 32. It leaves the large maps at once: they cost the most.

    Args:
        widths: The channels at strides 4, 8, 16 and 32. Stride 2 has half of the first.
        depths: The residual layers at strides 8, 16 and 32.
    """

    def __init__(
        self, widths: Sequence[int] | None = None, depths: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        widths, depths = widths or WIDTHS, depths or DEPTHS
        self.widths = tuple(widths[1:])
        self.stem = nn.Sequential(_halve(3, widths[0] // 2), _halve(widths[0] // 2, widths[0]))
        self.stages = nn.ModuleList(
            nn.Sequential(_halve(inputs, width), *(Residual(width) for _ in range(depth)))
            for (inputs, width), depth in zip(pairwise(widths), depths, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
