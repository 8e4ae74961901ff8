"""MultiScaleNet: brings the stride-4 map into the pyramid's stride-8 level."""

from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import ConvNorm, DepthwiseNorm, concatenate
from uavkernels.models.networks.layers.reshaping import space_to_depth
from uavkernels.models.networks.necks.domain_scale_kernel import DomainScaleKernel


class SPDConv(nn.Module):
    """Halves the resolution and drops no pixel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = ConvNorm(4 * inputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(space_to_depth(x))


class CSCT(nn.Module):
    """A depthwise convolution and a shuffle on a quarter of the channels, then a residual MLP."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.widths = [outputs // 4, outputs - outputs // 4]
        self.enter = ConvNorm(inputs, outputs)
        self.local = DepthwiseNorm(self.widths[0], 3)
        self.mlp = nn.Sequential(ConvNorm(outputs, outputs), ConvNorm(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        local, passed = self.enter(x).split(self.widths, dim=1)
        local = self.local(local)
        x = concatenate(local[:, 0::2], local[:, 1::2], passed)
        return x + self.mlp(x)


class CSPDomainScaleKernel(nn.Module):
    """DomainScaleKernel on a quarter of the channels."""

    def __init__(self, channels: int, window: int | None = None) -> None:
        super().__init__()
        self.widths = [channels // 4, channels - channels // 4]
        self.enter = ConvNorm(channels, channels)
        self.kernel = DomainScaleKernel(self.widths[0], window)
        self.leave = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        processed, passed = self.enter(x).split(self.widths, dim=1)
        return self.leave(concatenate(self.kernel(processed), passed))


class MultiScaleNet(nn.Module):
    def __init__(self, p2_width: int, p3_width: int, width: int, window: int | None = None) -> None:
        super().__init__()
        self.spdconv = SPDConv(p2_width, width)
        self.csct = CSCT(p3_width, width)
        self.mix = CSPDomainScaleKernel(3 * width, window)

    def forward(self, p2: Tensor, p3: Tensor, from_above: Tensor) -> Tensor:
        return self.mix(concatenate(self.spdconv(p2), from_above, self.csct(p3)))
