"""How many floating-point operations each op counts for, as `FlopCounterMode` takes it.

A multiply-add is two. The counts are of the plain algorithm, with depthwise branches merged.
Importing this module registers them with torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

# Importing these defines the ops.
from uavkernels.ops import attention, convolution, deformable_attention, fft_attention, grid_sample  # noqa: F401
from uavkernels.ops.depthwise.taps import Branches
from uavkernels.ops.torch_internals import CPU_FLASH_ATTENTION
from uavkernels.ops.training import dense  # noqa: F401

Shape = Sequence[int]
Formula = Callable[..., int]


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


def _convolution_on_gpu(backend: str, *arguments: Any, **named: Any) -> int:
    return _convolution(*arguments, **named)


def _trained_convolution_backward(
    grad: Shape, x: Shape, weight: Shape, stride: int, padding: int, of_x: bool, *_: Any, **__: Any
) -> int:
    return (1 + of_x) * _convolution(x, weight, out_shape=grad)


def _trained_linear_backward(
    grad: Shape, x: Shape, weight: Shape, of_x: bool, *_: Any, **__: Any
) -> int:
    return (1 + of_x) * _convolution(x, weight, out_shape=grad)


def _depthwise_backward(backend: str, grad: Shape, *arguments: Any, **_: Any) -> int:
    *inputs, for_input, for_parameters = arguments
    return (for_input + for_parameters) * _depthwise(backend, *inputs)


def _twice(forward: Formula) -> Formula:
    """Count a backward pass that redoes each product once for either of its factors."""
    return lambda backend, grad, *inputs, **_: 2 * forward(backend, *inputs)


_ours = torch.ops.uavkernels
_OUR_FORMULAS: dict[Any, Formula] = {
    _ours.multi_kernel_depthwise_conv2d: _depthwise,
    _ours.multi_kernel_depthwise_conv2d_backward: _depthwise_backward,
    _ours.fft_channel_attention: _fft_attention,
    _ours.fft_channel_attention_backward: _twice(_fft_attention),
    _ours.deformable_grid_sample: _grid_sample,
    _ours.deformable_grid_sample_backward: _twice(_grid_sample),
    _ours.multi_scale_deformable_attention: _deformable_attention,
    _ours.multi_scale_deformable_attention_backward: _twice(_deformable_attention),
    _ours.multi_head_attention: _attention,
    _ours.multi_head_attention_backward: _twice(_attention),
    _ours.fused_conv2d: _convolution,
    _ours.fused_conv2d_on_gpu: _convolution_on_gpu,
    _ours.trained_conv2d: _convolution,
    _ours.trained_conv2d_backward: _trained_convolution_backward,
    _ours.trained_linear: _convolution,
    _ours.trained_linear_backward: _trained_linear_backward,
}
for _op, _formula in _OUR_FORMULAS.items():
    register_flop_formula(_op)(_formula)

# A `custom_mapping` for counts of whole models. Torch counts its attention on a GPU only, and we
# register no formula for an op that is not ours.
FORMULAS: dict[Any, Formula] = {CPU_FLASH_ATTENTION: _torch_attention}
