"""A small backbone of dense 3x3 convolutions, which a CPU runs and trains near its peak."""

from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm

PLAIN_NAME = "plain_nano"


class Residual(ConvNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, activation=nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _halve(inputs: int, outputs: int) -> nn.Module:
    return ConvNorm(inputs, outputs, 3, 2, nn.ReLU)


class PlainBackbone(nn.Module):
    """Gives maps at strides 8, 16 and 32. It leaves the large maps at once: they cost the most."""

    widths = (48, 64, 96)

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = self.widths
        self.stem = nn.Sequential(_halve(3, 16), _halve(16, 32))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(_halve(32, fine), Residual(fine)),
                nn.Sequential(_halve(fine, middle), Residual(middle), Residual(middle)),
                nn.Sequential(_halve(middle, coarse), Residual(coarse)),
            ]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
