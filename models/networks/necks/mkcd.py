"""MKCD-FPN: stages that gather all levels at one and spread them back, then a gated fusion."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.networks.layers.conv import C2f, ConvNorm, Foldable, concatenate, fold_norm
from uavkernels.models.networks.layers.trained import Upsample, linear, normalise
from uavkernels.nn import MultiKernelDepthwiseConv2d, SlicedLinear

LEVELS = (3, 4, 5)


class ADown(nn.Module):
    """Halves the resolution: half the channels by convolution, half by pooling."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.convolved = ConvNorm(inputs // 2, outputs // 2, 3, 2)
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 2, 1), ConvNorm(inputs // 2, outputs // 2))

    def forward(self, x: Tensor) -> Tensor:
        first, second = F.avg_pool2d(x, 2, 1).chunk(2, dim=1)
        return concatenate(self.convolved(first), self.pooled(second))


class ResidualPair(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(ConvNorm(channels, channels, 3), ConvNorm(channels, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _gather(width: int, steps_down: int) -> nn.Module:
    """Build the layers that bring a level to the centre's resolution, at half its width."""
    half = width // 2
    if steps_down > 0:
        return nn.Sequential(
            ADown(width, half), *(ADown(half, half) for _ in range(steps_down - 1))
        )
    enlarge = [Upsample() for _ in range(-steps_down)]
    return nn.Sequential(*enlarge, ConvNorm(width, half))


def _spread(width: int, steps_down: int) -> nn.Module:
    """Build the layers that bring the centre to a level: bilinearly up, or down by SCDown."""
    layers: list[nn.Module] = [Upsample("bilinear") for _ in range(-steps_down)]
    for _ in range(steps_down):
        layers += [ConvNorm(width, width), ConvNorm(width, width, 3, 2, nn.Identity, groups=width)]
    return nn.Sequential(*layers)


class MKCDStage(Foldable):
    def __init__(self, config: AutoUAVFormerConfig) -> None:
        super().__init__()
        width, centre = config.neck_width or config.width, config.mkcd_centre
        gathered = 3 * (width // 2)
        self.centre = LEVELS.index(centre)
        self.gather = nn.ModuleList(_gather(width, centre - level) for level in LEVELS)
        self.kernels = MultiKernelDepthwiseConv2d(gathered, config.mkcd_kernels, identity=True)
        self.inner = ConvNorm(gathered, gathered)
        self.outer = ConvNorm(gathered, width)
        self.spread = nn.ModuleList(
            _spread(width, level - centre) for level in LEVELS if level != centre
        )
        self.merge = nn.ModuleList(
            C2f(2 * width, width, config.neck_depth, ResidualPair) for _ in self.spread
        )

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        z = concatenate(*(gather(x) for gather, x in zip(self.gather, levels, strict=True)))
        mixed = self.outer(z + self.inner(self.kernels(z)))
        others = [*levels[: self.centre], *levels[self.centre + 1 :]]
        merged = [
            merge(concatenate(spread(mixed), x))
            for spread, merge, x in zip(self.spread, self.merge, others, strict=True)
        ]
        return [*merged[: self.centre], mixed, *merged[self.centre :]]

    def fold(self) -> None:
        self.kernels.merge()


class SlicedConvNorm(Foldable):
    """A 1x1 convolution of the leading streams. Each stage count has a BatchNorm of its own."""

    def __init__(self, inputs: int, outputs: int, stage_counts: Sequence[int]) -> None:
        super().__init__()
        self.linear = SlicedLinear(inputs, outputs, bias=False)
        self.norms = nn.ModuleDict({str(count): nn.BatchNorm2d(outputs) for count in stage_counts})
        self.activation = nn.SiLU()

    def forward(self, x: Tensor, stages: int) -> Tensor:
        pixels = x.movedim(1, 3)
        if self.training and x.shape[1] == self.linear.in_features:
            mapped = linear(pixels, self.linear.weight, self.linear.bias)
        else:
            mapped = self.linear(pixels)
        return normalise(self.norms[str(stages)], mapped.movedim(3, 1), self.activation)

    def fold(self) -> None:
        (key,) = self.norms
        self.linear.weight, self.linear.bias = fold_norm(self.norms[key], self.linear.weight)
        self.norms[key] = nn.Identity()


class DepthFusion(nn.Module):
    """Mixes one level's streams, the neck's input and each stage's output, through gates."""

    def __init__(self, width: int, outputs: int, stage_counts: Sequence[int]) -> None:
        super().__init__()
        self.width, self.outputs, streams = width, outputs, max(stage_counts) + 1
        self.summarise = SlicedConvNorm(streams * width, width // 4, stage_counts)
        self.gate = SlicedLinear(width // 4, streams)
        self.mix = SlicedConvNorm(streams * width, outputs, stage_counts)

    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        stages, joined = len(streams) - 1, concatenate(*streams)
        gates = self.gate(self.summarise(joined, stages).movedim(1, 3), len(streams)).sigmoid()
        gated = gates[..., None] * joined.movedim(1, 3).unflatten(3, (len(streams), -1))
        return self.mix(gated.flatten(3).movedim(3, 1), stages)

    def count_parameters(self, stages: int) -> int:
        hidden, streams = self.width // 4, stages + 1
        return (streams * self.width + 2) * (hidden + self.outputs) + (hidden + 1) * streams


class MKCDFPN(nn.Module):
    def __init__(self, config: AutoUAVFormerConfig, stage_counts: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(MKCDStage(config) for _ in range(max(stage_counts)))
        width = config.neck_width or config.width
        self.fusions = nn.ModuleList(DepthFusion(width, config.width, stage_counts) for _ in LEVELS)

    def forward(self, levels: Sequence[Tensor], stages: int) -> list[Tensor]:
        by_depth = [levels]
        for index in range(stages):
            by_depth.append(self.stages[index](by_depth[-1]))
        by_level = zip(*by_depth, strict=True)
        return [fuse(streams) for fuse, streams in zip(self.fusions, by_level, strict=True)]

    def count_parameters(self, stages: int) -> int:
        """Return the size of a neck that is built for just this number of stages."""
        fusion = self.fusions[0]
        assert isinstance(fusion, DepthFusion)
        stage = sum(parameter.numel() for parameter in self.stages[0].parameters())
        return stages * stage + len(LEVELS) * fusion.count_parameters(stages)
