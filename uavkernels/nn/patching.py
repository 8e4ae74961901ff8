"""Swaps our ops into someone else's model."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.ops.checks import is_transformed

# Where our depthwise kernel starts to beat torch's: docs/patch.md has the measurements.
LEAST_TAPS_TRAINED, LEAST_TAPS_ON_CPU, LEAST_TAPS_ON_GPU, LEAST_PRODUCTS = 25, 81, 121, 10**7
_RT_DETR_ARGUMENTS = [
    "value",
    "value_spatial_shapes",
    "value_spatial_shapes_list",
    "level_start_index",
    "sampling_locations",
    "attention_weights",
    "im2col_step",
]


class Swaps(dict[str, str]):
    """What `patch` swapped, by each module's name."""

    def __str__(self) -> str:
        lines = (f"{count} x {kind}" for kind, count in Counter(self.values()).items())
        return "\n".join(lines) or "nothing was swapped"


class DepthwiseConv2d(nn.Conv2d):
    """Each call runs on our kernel if that is the faster for it, and else on torch's."""

    def forward(self, x: Tensor) -> Tensor:
        if not (_is_plain_map(x) and self._is_faster(x)):
            return super().forward(x)
        if self.weight.stride(1) == 1:  # Torch's result follows a channels-last weight too.
            x = x.contiguous(memory_format=torch.channels_last)
        return ops.multi_kernel_depthwise_conv2d(
            x, [self.weight], [self.bias], dilations=self.dilation[:1]
        )

    def _is_faster(self, x: Tensor) -> bool:
        taps = math.prod(self.kernel_size)
        if x.is_cuda:
            return taps >= LEAST_TAPS_ON_GPU
        if torch.is_grad_enabled() and self.weight.requires_grad:
            return True
        # A compiled graph serves many sizes.
        is_large = torch.compiler.is_compiling() or taps * x.numel() >= LEAST_PRODUCTS
        return taps >= LEAST_TAPS_ON_CPU and is_large


def _is_plain_map(x: Any) -> bool:
    """Tracers, `torch.func` and forward-mode autograd get torch's own convolution."""
    return (
        isinstance(x, Tensor)
        and not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() or is_transformed())
        and x.dim() == 4
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (x.is_cpu or x.is_cuda)
    )


class RTDetrSampling(nn.Module):
    """In the place of transformers' MultiScaleDeformableAttention, which has no parameters."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Sequence[Sequence[int]],
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        levels, points = attention_weights.shape[3:]
        return ops.multi_scale_deformable_attention(
            value,
            value_spatial_shapes_list,
            sampling_locations.flatten(3, 4),
            attention_weights.flatten(3),
            [points] * levels,
        )


class _PlanarGradient(torch.autograd.Function):
    """Gives the value's gradient the layout that transformers' own sampling gives it.

    D-FINE's values are its BatchNorms' outputs. On the CPU at batch 1, torch 2.14's BatchNorm
    misreads a gradient that comes from token-major memory, and returns a wrong one.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.movedim(1, 3).contiguous().movedim(3, 1)


def _dfine_sampling(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> Tensor:
    if value.is_cpu and len(value) == 1:
        value = _PlanarGradient.apply(value)
    return ops.multi_scale_deformable_attention(value, shapes, locations, weights, points)


def _is_worth_swapping(conv: Any) -> bool:
    """A subclass, or a `forward` set on the instance, may compute anything."""
    if type(conv) is not nn.Conv2d or "forward" in vars(conv):
        return False
    step = conv.dilation[0]
    return (
        1 < conv.groups == conv.in_channels == conv.out_channels
        and (conv.stride, conv.dilation, conv.padding_mode) == ((1, 1), (step, step), "zeros")
        and all(side % 2 for side in conv.kernel_size)
        and conv.padding in ("same", tuple(side // 2 * step for side in conv.kernel_size))
        and math.prod(conv.kernel_size) >= (LEAST_TAPS_TRAINED if step == 1 else 9)
    )


def _is_from_transformers(thing: Any, name: str) -> bool:
    return getattr(thing, "__name__", None) == name and thing.__module__.startswith("transformers.")


def _swap(module: Any) -> str | None:
    if _is_worth_swapping(module):
        module.__class__ = DepthwiseConv2d
        (height, width), taps = module.kernel_size, math.prod(module.kernel_size)
        when = ", on a CPU" if taps >= LEAST_TAPS_ON_CPU else ", when trained on a CPU"
        when = "" if taps >= LEAST_TAPS_ON_GPU else when
        return f"{height}x{width} depthwise convolution{when}"
    if _is_from_transformers(type(module), "MultiScaleDeformableAttention") and (
        list(inspect.signature(module.forward).parameters) == _RT_DETR_ARGUMENTS
    ):
        module.__class__ = RTDetrSampling
        return "deformable attention"
    core = getattr(module, "ms_deformable_attn_core", None)
    # D-FINE's "discrete" method takes the nearest pixel, which our op does not.
    if _is_from_transformers(core, "multi_scale_deformable_attention_v2") and (
        getattr(module, "decoder_method", None) == "default"
    ):
        module.ms_deformable_attn_core = _dfine_sampling
        return "deformable attention"
    return None


def patch(model: nn.Module) -> Swaps:
    """Swaps in our ops where they are faster, in place, and returns what it swapped.

    It takes stride-1 depthwise convolutions, and the deformable attention of transformers'
    RT-DETR and D-FINE. Outputs, parameters, hooks and `state_dict` keys stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return Swaps((name, kind) for name, module in model.named_modules() if (kind := _swap(module)))
