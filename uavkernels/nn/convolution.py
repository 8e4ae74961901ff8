"""The layers that `fuse()` puts in the place of dense convolutions and linear maps."""

from typing import Any

from torch import Tensor, nn

from uavkernels import ops
from uavkernels.ops.convolution import ACTIVATIONS, linear_by_convolution

_ACTIVATION_NAMES: dict[type, str | None] = {nn.Identity: None, nn.ReLU: "relu", nn.SiLU: "silu"}


class FusedConv2d(nn.Conv2d):
    """Applies a dense convolution and its activation in one call. It shares `conv`'s parameters."""

    def __init__(self, conv: Any, activation: str | None) -> None:
        sizes = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
        super().__init__(*sizes, device="meta")
        self.weight, self.bias, self.activation = conv.weight, conv.bias, activation
        self.train(conv.training)

    def forward(self, x: Tensor) -> Tensor:
        if not _is_plain(self):  # Its settings were changed after fusing.
            return ACTIVATIONS[self.activation](super().forward(x))
        stride, padding = self.stride[0], int(self.padding[0])
        return ops.fused_conv2d(
            x, self.weight, self.bias, stride=stride, padding=padding, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class FusedLinear(nn.Linear):
    """Runs a plain or sliced layer at full size, as a 1x1 convolution. It shares its parameters."""

    def __init__(self, linear: Any) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias
        self.train(linear.training)

    def forward(self, x: Tensor, out_features: int | None = None) -> Tensor:
        assert out_features in (None, self.out_features)
        return linear_by_convolution(x, self.weight, self.bias)


def fuse_activation(conv: nn.Conv2d, activation: nn.Module) -> tuple[nn.Conv2d, nn.Module]:
    """Return the two modules that replace a convolution and the activation after it.

    Where our kernel can do the work of both, they are a `FusedConv2d` and an identity.
    """
    is_bare = type(conv) is nn.Conv2d or (type(conv) is FusedConv2d and conv.activation is None)
    if not (is_bare and _is_plain(conv)):
        return conv, activation
    if type(activation) not in _ACTIVATION_NAMES:
        return FusedConv2d(conv, None), activation
    return FusedConv2d(conv, _ACTIVATION_NAMES[type(activation)]), nn.Identity()


def _is_plain(conv: nn.Conv2d) -> bool:
    """Return whether `ops.fused_conv2d`, with one stride and one padding, can express `conv`."""
    return (
        (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and _is_equal_pair(conv.stride)
        and _is_equal_pair(conv.padding)
    )


def _is_equal_pair(setting: object) -> bool:
    return isinstance(setting, tuple) and len(setting) == 2 and setting[0] == setting[1]
