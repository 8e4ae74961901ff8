"""RT-DETR's neck: a top-down and then a bottom-up path."""

from collections.abc import Sequence

from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm, RepC3, concatenate
from uavkernels.models.networks.layers.reshaping import upsample
from uavkernels.models.networks.necks.multiscalenet import MultiScaleNet


class Pyramid(nn.Module):
    def __init__(self, width: int, depth: int, multiscalenet: MultiScaleNet | None = None) -> None:
        super().__init__()
        middle = width if multiscalenet is None else width // 2
        self.top = ConvNorm(width, width)
        self.middle = nn.Sequential(RepC3(2 * width, width, depth), ConvNorm(width, middle))
        self.multiscalenet = multiscalenet
        self.out3 = RepC3(width + middle, width, depth)
        self.down3 = ConvNorm(width, width, 3, 2)
        self.out4 = RepC3(width + middle, width, depth)
        self.down4 = ConvNorm(width, width, 3, 2)
        self.out5 = RepC3(2 * width, width, depth)

    def forward(self, levels: Sequence[Tensor], p2: Tensor | None = None) -> list[Tensor]:
        """Mix levels that are `width` wide. MultiScaleNet takes the backbone's own P2 and P3."""
        p3, p4, p5 = levels
        top = self.top(p5)
        middle = self.middle(concatenate(upsample(top), p4))
        if self.multiscalenet is None:
            out3 = self.out3(concatenate(upsample(middle), p3))
        else:
            out3 = self.out3(self.multiscalenet(p2, p3, upsample(middle)))
        out4 = self.out4(concatenate(self.down3(out3), middle))
        out5 = self.out5(concatenate(self.down4(out4), top))
        return [out3, out4, out5]
