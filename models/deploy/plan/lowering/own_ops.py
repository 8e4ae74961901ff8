"""Rules for this library's ops, which call the kernels that they call outside a plan."""

from uavkernels.models.deploy.plan.lowering.convolutions import DEPTHWISE_WIDTHS, convolution
from uavkernels.models.deploy.plan.lowering.rules import (
    Rule,
    constant,
    is_channels_last,
    on_channels_last,
    require,
    rows_of,
)
from uavkernels.models.deploy.plan.steps import KernelCall, Step
from uavkernels.models.deploy.plan.views import View, new_view, view_of
from uavkernels.ops.torch_internals import CPU_FLASH_ATTENTION


def _per_channel(view: View) -> View:
    return view_of(constant(view)[None, :, None, None])


def _depthwise(
    outputs: list[View],
    backend: str,
    x: View,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[View],
) -> list[Step]:
    weights, biases = parameters[: len(dilations)], parameters[len(dilations) :]
    channels, _, height, width = weights[0].shape
    if dilations == [1] and not identity and width in DEPTHWISE_WIDTHS and height <= width:
        bias, padding = biases[0] if biases else None, [height // 2, width // 2]
        return convolution(outputs, x, weights[0], bias, [1], padding, groups=channels)
    packed = [view_of(constant(weight).contiguous()) for weight in weights]
    packed += map(_per_channel, biases)
    settings = [identity, direct_sums, *dilations]
    return on_channels_last(
        outputs[0], x, lambda out, x: KernelCall([out], [x, *packed], "depthwise", settings)
    )


def _attention(
    outputs: list[View], backend: str, query: View, key: View, value: View, scale: float
) -> list[Step]:
    require(all(view.strides[3] == 1 for view in (outputs[0], query, key, value)))
    softmax = new_view(*query.shape[:3], 2)
    return [KernelCall([outputs[0], softmax], [query, key, value], "attention", (), [scale])]


def _torch_attention(
    outputs: list[View],
    query: View,
    key: View,
    value: View,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> list[Step]:
    require(not (dropout or is_causal or attn_mask) and query.shape[:2] == key.shape[:2])
    out, query, key, value = (v.permute((0, 2, 1, 3)) for v in (outputs[0], query, key, value))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return _attention([out], "cpu", query, key, value, scale)


def _deformable_attention(
    outputs: list[View],
    backend: str,
    value: View,
    locations: View,
    weights: View,
    levels: list[int],
) -> list[Step]:
    def by_head(view: View) -> View:
        dense = new_view(*weights.shape[:3], view.size * weights.shape[3] // weights.size)
        rows_of(view, view.size)  # It must be contiguous.
        return dense._replace(buffer=view.buffer, offset=view.offset)

    require(value.strides[3] == 1)
    inputs: list[View | None] = [value, by_head(locations), by_head(weights)]
    return [KernelCall([by_head(outputs[0])], inputs, "deformable_attention", levels)]


def _fft_attention(
    outputs: list[View],
    backend: str,
    x: View,
    weight: View,
    alpha: View,
    beta: View,
    value: View | None,
) -> list[Step]:
    pointwise = weight.shape[2:] == (1, 1)
    weight = weight.expand((*x.shape[:2], 1, 1) if pointwise else x.shape)
    others = [value, weight, _per_channel(alpha), _per_channel(beta)]
    kernel = "pointwise_attention" if pointwise else "spectral_attention"
    return on_channels_last(outputs[0], x, lambda out, x: KernelCall([out], [x, *others], kernel))


def _grid_sample(
    outputs: list[View],
    backend: str,
    x: View,
    offsets: View,
    gate: View | None,
    add_to: View | None,
) -> list[Step]:
    require(add_to is None or is_channels_last(add_to))
    return on_channels_last(
        outputs[0], x, lambda out, x: KernelCall([out], [x, offsets, gate, add_to], "grid_sample")
    )


RULES: dict[str, Rule] = {
    "uavkernels.multi_kernel_depthwise_conv2d.default": _depthwise,
    "uavkernels.multi_head_attention.default": _attention,
    "uavkernels.multi_scale_deformable_attention.default": _deformable_attention,
    "uavkernels.fft_channel_attention.default": _fft_attention,
    "uavkernels.deformable_grid_sample.default": _grid_sample,
    str(CPU_FLASH_ATTENTION.default): _torch_attention,
}
