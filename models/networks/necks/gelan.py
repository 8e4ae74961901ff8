"""D-FINE's neck, which is RT-DETR's with GELAN's blocks and cheaper ways down."""

from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm, RepConv, concatenate
from uavkernels.models.networks.necks.pyramid import Pyramid


class RepBranch(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            ConvNorm(inputs, outputs), *(RepConv(outputs) for _ in range(depth))
        )
        self.shortcut = ConvNorm(inputs, outputs)
        self.leave = ConvNorm(outputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.main(x) + self.shortcut(x))


class GelanBlock(nn.Module):
    """Mixes two joined maps: half the channels pass two branches, and every result is kept."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.enter = ConvNorm(2 * width, 2 * width)
        self.first = RepBranch(width, width // 2, depth)
        self.second = RepBranch(width // 2, width // 2, depth)
        self.leave = ConvNorm(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        first = self.first(x.chunk(2, dim=1)[1])
        return self.leave(concatenate(x, first, self.second(first)))


class GelanPyramid(Pyramid):
    """Keeps the paths of `Pyramid`, and replaces each of its layers."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, depth=0)

        def lateral() -> ConvNorm:
            return ConvNorm(width, width, activation=nn.Identity)

        self.top = lateral()
        self.middle = nn.Sequential(GelanBlock(width, depth), lateral())
        for name in ("out3", "out4", "out5"):
            self.add_module(name, GelanBlock(width, depth))
        for name in ("down3", "down4"):
            halve = ConvNorm(width, width, 3, 2, nn.Identity, groups=width)
            self.add_module(name, nn.Sequential(lateral(), halve))
