"""Convolution blocks, and how they fold for inference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.layers.trained import convolve, normalise
from uavkernels.nn import MultiKernelDepthwiseConv2d
from uavkernels.nn.convolution import fuse_activation

Activation = Callable[[], nn.Module]


class Foldable(nn.Module):
    """A module with a cheaper form for inference."""

    def fold(self) -> None:
        """Change to that form, in place. The module's children have already been folded."""
        raise NotImplementedError


def fold_all(module: nn.Module) -> None:
    for child in module.children():
        fold_all(child)
    if isinstance(module, Foldable):
        module.fold()


def fold_norm(
    norm: nn.Module, weight: Tensor, bias: Tensor | None = None
) -> tuple[nn.Parameter, nn.Parameter]:
    """Return the weight and bias of a convolution that includes the BatchNorm after it."""
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if bias is None else bias - norm.running_mean
    return nn.Parameter(weight * scale.view(-1, *[1] * (weight.dim() - 1))), nn.Parameter(
        norm.bias + scale * shift
    )


class ConvNorm(Foldable):
    """Convolution, BatchNorm and activation. Pass `nn.Identity` for no activation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        activation: Activation = nn.SiLU,
        bias: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias
        )
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return normalise(self.norm, convolve(self.conv, x), self.activation)

    def fold(self) -> None:
        self.conv.weight, self.conv.bias = fold_norm(self.norm, self.conv.weight, self.conv.bias)
        self.norm = nn.Identity()
        self.conv, self.activation = fuse_activation(self.conv, self.activation)


class DepthwiseNorm(Foldable):
    """Stride-1 depthwise convolution on our kernel, BatchNorm and activation."""

    def __init__(
        self, channels: int, kernel: int, dilation: int = 1, activation: Activation = nn.SiLU
    ) -> None:
        super().__init__()
        self.conv = MultiKernelDepthwiseConv2d(channels, [kernel], dilations=[dilation], bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(channels)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return normalise(self.norm, self.conv(x), self.activation)

    def fold(self) -> None:
        self.conv.weights[0], bias = fold_norm(self.norm, self.conv.weights[0])
        self.conv.biases = nn.ParameterList([bias])
        self.norm = nn.Identity()


class RepConv(Foldable):
    """Parallel 3x3 and 1x1 convolutions that fold into one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvNorm(channels, channels, 3, activation=nn.Identity)
        self.point: ConvNorm | None = ConvNorm(channels, channels, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) if self.point is None else F.silu(self.wide(x) + self.point(x))

    def fold(self) -> None:
        assert self.point is not None
        wide, point = self.wide.conv, self.point.conv
        assert wide.bias is not None
        assert point.bias is not None
        wide.weight[..., 1:2, 1:2] += point.weight
        wide.bias += point.bias
        self.point = None
        self.wide.conv, self.wide.activation = fuse_activation(wide, nn.SiLU())


class RepC3(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        hidden = outputs // 2
        self.main = nn.Sequential(
            ConvNorm(inputs, hidden), *(RepConv(hidden) for _ in range(depth))
        )
        self.shortcut = ConvNorm(inputs, hidden)
        self.project = ConvNorm(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.main(x) + self.shortcut(x))


class C2f(nn.Module):
    """Runs blocks on half the channels, and mixes both halves with every block's output."""

    def __init__(
        self, inputs: int, outputs: int, depth: int, block: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.enter = ConvNorm(inputs, outputs)
        self.blocks = nn.ModuleList(block(outputs // 2) for _ in range(depth))
        self.leave = ConvNorm((2 + depth) * outputs // 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, dim=1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(concatenate(*parts))


def concatenate(*maps: Tensor) -> Tensor:
    return torch.cat(maps, dim=1)
