"""How many floating-point operations each op counts for, as `FlopCounterMode` takes it.

A multiply-add is two. The counts are of the plain algorithm, with depthwise branches merged.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uavkernels.ops.depthwise.taps import Branches
from uavkernels.ops.torch_internals import CPU_FLASH_ATTENTION

Shape = Sequence[int]


def _depthwise(
    backend: str,
    x: Shape,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Shape],
    **_: Any,
) -> int:
    shapes = tuple((w[2], w[3], d) for w, d in zip(parameters, dilations, strict=False))
    return 2 * len(set(Branches(shapes, 0, identity).taps())) * math.prod(x)


def _fft_attention(backend: str, x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    """Count a real and a complex transform, at 5 N log2(N) for a complex one."""
    transforms = 0 if tuple(weight[2:]) == (1, 1) else 7.5 * math.log2(x[2] * x[3])
    return round((4 + transforms) * math.prod(x))


def _grid_sample(backend: str, x: Shape, *_: Any, **__: Any) -> int:
    return 8 * math.prod(x)


def _deformable_attention(
    backend: str, value: Shape, locations: Shape, weights: Shape, *_: Any, **__: Any
) -> int:
    return 8 * math.prod(weights) * value[3]


def _attention(backend: str, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:3]) * key[1] * (query[3] + value[3])


def _torch_attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (query[3] + value[3])


def _convolution(x: Shape, weight: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


FORMULAS: dict[Any, Callable[..., int]] = {
    torch.ops.uavkernels.multi_kernel_depthwise_conv2d: _depthwise,
    torch.ops.uavkernels.fft_channel_attention: _fft_attention,
    torch.ops.uavkernels.deformable_grid_sample: _grid_sample,
    torch.ops.uavkernels.multi_scale_deformable_attention: _deformable_attention,
    torch.ops.uavkernels.multi_head_attention: _attention,
    torch.ops.uavkernels.fused_conv2d: _convolution,
    # torch counts this one on a GPU only.
    CPU_FLASH_ATTENTION: _torch_attention,
}
