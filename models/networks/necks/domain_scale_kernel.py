"""MultiScaleNet's DomainScaleKernel: frequency, large-kernel and cross-scale branches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.layers.conv import ConvNorm, Foldable, concatenate
from uavkernels.models.networks.layers.reshaping import space_to_depth
from uavkernels.models.networks.layers.trained import Conv2d, resize
from uavkernels.models.networks.layers.windows import in_windows
from uavkernels.nn import FFTChannelAttention, MultiKernelDepthwiseConv2d


def _pointwise(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return Conv2d(inputs, outputs, 1, bias=bias)


class FSCA(nn.Module):
    """Frequency, then spatial channel attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frequency = _pointwise(channels, channels)
        self.spatial = _pointwise(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.frequency(F.adaptive_avg_pool2d(x, 1))
        x = ops.fft_channel_attention(x, weight, x.new_ones(x.shape[1]), x.new_zeros(x.shape[1]))
        return self.spatial(F.adaptive_avg_pool2d(x, 1)) * x


class FGM(nn.Module):
    """Frequency gating: one projection of the map masks the spectrum of another."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mask = _pointwise(channels, channels)
        self.value = _pointwise(channels, channels)
        self.attention = FFTChannelAttention(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.attention(x, self.mask(x), self.value(x))


class SCD(nn.Module):
    """Halves the resolution by slicing, convolution and pooling, and mixes the three."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local = MultiKernelDepthwiseConv2d(channels, [3])
        self.sliced = ConvNorm(4 * channels, channels, activation=nn.Identity, bias=True)
        self.convolved = nn.Sequential(
            nn.Conv2d(channels, channels, 3, 2, 1, groups=channels),
            nn.GELU(),
            nn.BatchNorm2d(channels),
        )
        self.pooled = nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(channels))
        self.mix = _pointwise(3 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        local = self.local(x)
        sliced = self.sliced(space_to_depth(x))
        return self.mix(concatenate(sliced, self.convolved(local), self.pooled(local)))


class MSAF(nn.Module):
    """A fine and a coarse map each take from the other what their own gate shuts out."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.fine_gate = _pointwise(channels, half, bias=False)
        self.coarse_gate = _pointwise(channels, half, bias=False)
        self.fine = ConvNorm(half, half)
        self.coarse = ConvNorm(half, half)
        self.mix = ConvNorm(2 * half, channels, 3)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        fine, coarse = self.fine_gate(fine), self.coarse_gate(coarse)
        fine_gate, coarse_gate = fine.sigmoid(), coarse.sigmoid()
        fine, coarse = self.fine(fine), self.coarse(coarse)
        fine = (1 + fine_gate) * fine + (1 - fine_gate) * resize(coarse_gate * coarse, fine)
        coarse = (1 + coarse_gate) * coarse + (1 - coarse_gate) * resize(fine_gate * fine, coarse)
        return self.mix(concatenate(resize(coarse, fine), fine))


class DomainScaleKernel(Foldable):
    """Its frequency branch takes the whole map, or each `window` of it."""

    def __init__(self, channels: int, window: int | None = None) -> None:
        super().__init__()
        self.window = window
        self.enter = _pointwise(channels, channels)
        self.fsca = FSCA(channels)
        self.fgm = FGM(channels)
        self.scd = SCD(channels)
        self.msaf = MSAF(channels)
        self.kernels = MultiKernelDepthwiseConv2d(channels, [1, (1, 31), (31, 1), 31, 5])
        self.leave = _pointwise(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        z = F.gelu(self.enter(x))
        filtered = in_windows(lambda part: self.fgm(self.fsca(part)), z, self.window)
        mixed = self.msaf(filtered, self.scd(z))
        return self.leave(torch.relu(x + mixed + self.kernels(z)))

    def fold(self) -> None:
        self.kernels.merge()
