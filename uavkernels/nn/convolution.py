from torch import Tensor, nn

from uavkernels import ops
from uavkernels.ops.convolution import linear_by_convolution

_NAMES: dict[type, str | None] = {nn.Identity: None, nn.ReLU: "relu", nn.SiLU: "silu"}


class FusedConv2d(nn.Conv2d):
    """A dense convolution that includes the activation after it. `fuse_activation` makes one."""

    activation: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        stride, padding = self.stride[0], int(self.padding[0])
        return ops.fused_conv2d(
            x, self.weight, self.bias, stride=stride, padding=padding, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class FusedLinear(nn.Linear):
    """Stands in for a plain or a sliced layer that runs at its full size, as a 1x1 convolution."""

    def forward(self, x: Tensor, out_features: int | None = None) -> Tensor:
        assert out_features in (None, self.out_features)
        return linear_by_convolution(x, self.weight, self.bias)


def fuse_activation(conv: nn.Conv2d, activation: nn.Module) -> nn.Module:
    """Makes a plain convolution a FusedConv2d in place. Returns what is left to apply after it."""
    is_plain = (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
    is_square = len(set(conv.stride)) == 1 and conv.padding == (conv.padding[0],) * 2
    if type(conv) not in (nn.Conv2d, FusedConv2d) or not (is_plain and is_square):
        return activation
    conv.__class__ = FusedConv2d
    assert isinstance(conv, FusedConv2d)
    if conv.activation is not None or type(activation) not in _NAMES:
        return activation
    conv.activation = _NAMES[type(activation)]
    return nn.Identity()
