"""Rules for pooling and resizing. Each works out which pixels an output reads."""

import numpy as np

from uavkernels.models.deploy.plan.lowering.rules import Rule, on_channels_last, pair, require
from uavkernels.models.deploy.plan.steps import KernelCall, Pool, Step, Windows
from uavkernels.models.deploy.plan.views import View


def _pool(out: View, x: View, maximum: bool, windows: list[Windows]) -> list[Step]:
    return on_channels_last(out, x, lambda out, x: Pool([out], [x], maximum, *windows))


def _sides(out: View, x: View) -> list[tuple[int, int]]:
    """Return the input's and the output's height, and then their widths."""
    return list(zip(x.shape[-2:], out.shape[-2:], strict=True))


def _sliding(
    out: View, x: View, kernel: list[int], stride: list[int], padding: list[int]
) -> list[Windows]:
    axes = zip(_sides(out, x), pair(kernel), pair(stride or kernel), pair(padding), strict=True)
    return [
        [(max(i * step - pad, 0), min(i * step - pad + size, inputs)) for i in range(count)]
        for (inputs, count), size, step, pad in axes
    ]


def _max_pool(
    outputs: list[View],
    x: View,
    kernel: list[int],
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    ceil_mode: bool = False,
) -> list[Step]:
    require(set(dilation or [1]) == {1})
    return _pool(outputs[0], x, True, _sliding(outputs[0], x, kernel, stride or [], padding or [0]))


def _average_pool(
    outputs: list[View],
    x: View,
    kernel: list[int],
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> list[Step]:
    padding = padding or [0]
    require(divisor is None and not (count_include_pad and any(padding)))
    return _pool(outputs[0], x, False, _sliding(outputs[0], x, kernel, stride or [], padding))


def adaptive_pool(outputs: list[View], x: View, size: object = None) -> list[Step]:
    windows = [
        [(i * inputs // count, -(-(i + 1) * inputs // count)) for i in range(count)]
        for inputs, count in _sides(outputs[0], x)
    ]
    return _pool(outputs[0], x, False, windows)


def _nearest(outputs: list[View], x: View, size: object, *scales: float | None) -> list[Step]:
    windows = []
    for inputs, count in _sides(outputs[0], x):
        factor = count // inputs
        require(count == factor * inputs and set(scales) <= {None, factor})
        windows.append([(i // factor, i // factor + 1) for i in range(count)])
    return _pool(outputs[0], x, True, windows)


def _bilinear(
    outputs: list[View], x: View, size: object, align_corners: bool, *scales: float | None
) -> list[Step]:
    firsts: list[int] = []
    shares: list[float] = []
    for inputs, count in _sides(outputs[0], x):
        require(set(scales) <= {None, count / inputs})
        places = np.arange(count, dtype=np.float32)  # In float32, to round as PyTorch does.
        if align_corners:
            places *= np.float32((inputs - 1) / max(count - 1, 1))
        else:
            places = np.maximum((places + 0.5) * np.float32(inputs / count) - 0.5, 0)
        first = np.minimum(places.astype(np.int64), inputs - 1)
        firsts += first.tolist()
        shares += (places - first).tolist()
    return on_channels_last(
        outputs[0], x, lambda out, x: KernelCall([out], [x], "bilinear", firsts, shares)
    )


RULES: dict[str, Rule] = {
    "aten.max_pool2d_with_indices.default": _max_pool,
    "aten.avg_pool2d.default": _average_pool,
    "aten._adaptive_avg_pool2d.default": adaptive_pool,
    "aten.upsample_nearest2d.default": _nearest,
    "aten.upsample_bilinear2d.default": _bilinear,
}
