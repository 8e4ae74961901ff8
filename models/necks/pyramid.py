"""RT-DETR's hybrid encoder: AIFI on the deepest map, then a top-down and a bottom-up path."""

from collections.abc import Sequence

from torch import Tensor, nn

from uavkernels.models.config import HSFDETRConfig
from uavkernels.models.layers.conv import ConvNorm, RepC3, concatenate
from uavkernels.models.layers.reshaping import upsample
from uavkernels.models.layers.transformer import AIFI
from uavkernels.models.necks.multiscalenet import MultiScaleNet


class PlainLateral(nn.Module):
    """What stands in MultiScaleNet's place in the baseline."""

    def __init__(self, p3_width: int, width: int) -> None:
        super().__init__()
        self.out_width = 2 * width
        self.project = ConvNorm(p3_width, width, activation=nn.Identity)

    def forward(self, p2: Tensor, p3: Tensor, from_above: Tensor) -> Tensor:
        return concatenate(from_above, self.project(p3))


class Pyramid(nn.Module):
    def __init__(self, config: HSFDETRConfig, backbone_widths: Sequence[int]) -> None:
        super().__init__()
        p2_width, p3_width, p4_width, p5_width = backbone_widths
        width, depth = config.width, config.neck_depth
        middle = width // 2 if config.multiscalenet else width
        self.top = nn.Sequential(
            ConvNorm(p5_width, width, activation=nn.Identity),
            AIFI(width, config.heads, config.feedforward_width),
            ConvNorm(width, width),
        )
        self.lateral4 = ConvNorm(p4_width, width, activation=nn.Identity)
        self.middle = nn.Sequential(RepC3(2 * width, width, depth), ConvNorm(width, middle))
        self.lateral3 = (
            MultiScaleNet(p2_width, p3_width, middle)
            if config.multiscalenet
            else PlainLateral(p3_width, width)
        )
        self.out3 = RepC3(self.lateral3.out_width, width, depth)
        self.down3 = ConvNorm(width, width, 3, 2)
        self.out4 = RepC3(width + middle, width, depth)
        self.down4 = ConvNorm(width, width, 3, 2)
        self.out5 = RepC3(2 * width, width, depth)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        p2, p3, p4, p5 = maps
        top = self.top(p5)
        middle = self.middle(concatenate(upsample(top), self.lateral4(p4)))
        out3 = self.out3(self.lateral3(p2, p3, upsample(middle)))
        out4 = self.out4(concatenate(self.down3(out3), middle))
        out5 = self.out5(concatenate(self.down4(out4), top))
        return [out3, out4, out5]
