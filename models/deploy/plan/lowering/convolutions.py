"""Rules for convolutions, and for linear maps, which are 1x1 convolutions of one row."""

from uavkernels.models.deploy.plan.lowering.rules import (
    Rule,
    constant,
    on_channels_last,
    pair,
    require,
    rows_of,
    vector,
)
from uavkernels.models.deploy.plan.steps import Activation, Convolution, Step
from uavkernels.models.deploy.plan.views import View

DEPTHWISE_WIDTHS = (3, 5, 7)


def convolution(
    outputs: list[View],
    x: View,
    weight: View,
    bias: View | None,
    stride: list[int],
    padding: list[int],
    dilation: tuple[int, ...] = (1,),
    transposed: bool = False,
    output_padding: object = None,
    groups: int = 1,
    activation: int = 0,
) -> list[Step]:
    channels = weight.shape[0]
    require(len(weight.shape) == 4 and set(dilation) == {1} and not transposed)
    if groups > 1:
        require(groups == channels == x.shape[1])
        require(weight.shape[3] in DEPTHWISE_WIDTHS and stride[-1] <= 2)

    def make(out: View, x: View) -> Step:
        return Convolution(
            [rows_of(out.permute((2, 3, 1)), channels)],
            [x, None, None],
            constant(weight),
            vector(bias, channels, 0),
            pair(out.shape[2:]),
            pair(stride),
            pair(padding),
            depthwise=groups > 1,
            activation=Activation(activation),
        )

    return on_channels_last(outputs[0], x, make)


def _fused_convolution(
    outputs: list[View],
    x: View,
    weight: View,
    bias: View | None,
    stride: int,
    padding: int,
    activation: int,
) -> list[Step]:
    return convolution(outputs, x, weight, bias, [stride], [padding], activation=activation)


def _linear(
    outputs: list[View], bias: View | None, x: View, weight: View, beta: float = 1, alpha: float = 1
) -> list[Step]:
    (count, inputs), channels = x.shape, weight.shape[1]
    require(alpha == beta == 1 and (bias is None or bias.shape == (channels,)))
    pitch = rows_of(x, inputs).strides[0]
    row = View(x.buffer, x.offset, (1, inputs, 1, count), (0, 1, 0, pitch))
    kernel = constant(weight).T[..., None, None]
    out = rows_of(outputs[0], channels)
    return [Convolution([out], [row, None, None], kernel, vector(bias, channels, 0), (1, count))]


RULES: dict[str, Rule] = {
    "aten.convolution.default": convolution,
    "uavkernels.fused_conv2d.default": _fused_convolution,
    "aten.addmm.default": _linear,
    "aten.mm.default": lambda outputs, x, weight: _linear(outputs, None, x, weight),
}
