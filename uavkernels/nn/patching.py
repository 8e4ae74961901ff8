"""Swaps our ops into someone else's model."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from uavkernels import ops
from uavkernels.ops.torch_internals import is_transformed

# The sizes from which our depthwise kernel beats torch's. Those for a GPU are estimates.
LEAST_TAPS_TRAINED = 25
LEAST_DILATED_TAPS_TRAINED = 9
LEAST_TAPS_ON_CPU = 81
LEAST_PRODUCTS_ON_CPU = 10**7
LEAST_TAPS_ON_GPU = 121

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
    """Maps the name of each module that `patch` swapped to its kind. Printing it counts them."""

    def __str__(self) -> str:
        lines = (f"{count} x {kind}" for kind, count in Counter(self.values()).items())
        return "\n".join(lines) or "nothing was swapped"


class DepthwiseConv2d(nn.Conv2d):
    """Runs a call on our kernel if that suits it and is faster, and otherwise on torch's.

    It decides at each call, as the layer's settings and parameters may change after `patch`.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (_is_plain_map(x) and _suits_our_kernel(self) and self._is_faster(x)):
            return super().forward(x)
        if self.weight.stride(1) == 1:  # Torch's result follows a channels-last weight too.
            x = x.contiguous(memory_format=torch.channels_last)
        # Direct sums round as torch's do. An FFT would turn exact zeros into noise of either sign.
        return ops.multi_kernel_depthwise_conv2d(
            x, [self.weight], [self.bias], dilations=self.dilation[:1], direct_sums=True
        )

    def _is_faster(self, x: Tensor) -> bool:
        taps = math.prod(self.weight.shape[2:])
        if x.is_cuda:
            return taps >= LEAST_TAPS_ON_GPU
        if torch.is_grad_enabled() and self.weight.requires_grad:
            return True
        # A compiled graph serves many sizes.
        is_large = torch.compiler.is_compiling() or taps * x.numel() >= LEAST_PRODUCTS_ON_CPU
        return taps >= LEAST_TAPS_ON_CPU and is_large


def _suits_our_kernel(conv: nn.Conv2d) -> bool:
    """Return whether the layer is now a large depthwise convolution that keeps the map's size."""
    # A parametrised weight is computed at each reading, which may also change its state.
    if is_parametrized(conv) or conv.weight.dim() != 4:
        return False
    if not isinstance(conv.dilation, tuple) or len(conv.dilation) != 2:
        return False
    (outputs, inputs, height, width), step = conv.weight.shape, conv.dilation[0]
    return (
        inputs == 1
        and 1 < outputs == conv.groups
        and (conv.stride, conv.dilation, conv.padding_mode) == ((1, 1), (step, step), "zeros")
        and height % 2 == width % 2 == 1
        and conv.padding in ("same", (height // 2 * step, width // 2 * step))
        and height * width >= (LEAST_TAPS_TRAINED if step == 1 else LEAST_DILATED_TAPS_TRAINED)
    )


def _is_plain_map(x: Any) -> bool:
    """Return whether our kernel takes x. Tracers, `torch.func` and forward mode get torch's."""
    return (
        isinstance(x, Tensor)
        and not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() or is_transformed())
        and x.dim() == 4
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (x.is_cpu or x.is_cuda)
    )


class RTDetrSampling(nn.Module):
    """Stands in for transformers' MultiScaleDeformableAttention, which has no parameters."""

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


def _dfine_sampling(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> Tensor:
    return ops.multi_scale_deformable_attention(value, shapes, locations, weights, points)


def _is_from_transformers(thing: Any, name: str) -> bool:
    return getattr(thing, "__name__", None) == name and thing.__module__.startswith("transformers.")


def _describe(conv: nn.Conv2d) -> str:
    height, width = conv.weight.shape[2:]
    kind = f"{height}x{width} depthwise convolution"
    if height * width >= LEAST_TAPS_ON_GPU:
        return kind
    if height * width >= LEAST_TAPS_ON_CPU:
        return f"{kind}, on a CPU"
    return f"{kind}, when trained on a CPU"


def _swap(module: Any) -> str | None:
    """Swap our op into one module if it suits, and say what kind of module that is.

    The module changes its class, as in torch's `parametrize`. A replacement would lose its hooks
    and the caller's references to it, and a model that is a single layer has no parent to hold one.
    """
    # A subclass, or a `forward` set on the instance, may compute anything.
    if type(module) is nn.Conv2d and "forward" not in vars(module) and _suits_our_kernel(module):
        module.__class__ = DepthwiseConv2d
        return _describe(module)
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
    """Make another library's model run on our kernels where they are faster, in place.

    It swaps large stride-1 depthwise convolutions, and the deformable attention of transformers'
    RT-DETR and D-FINE. Results stay the same up to rounding, and a convolution's exact zeros stay
    zero. Parameters, hooks and `state_dict` keys do not change, and a swapped convolution still
    obeys later changes to its settings.

    Args:
        model: Any module.

    Returns:
        A dict from the name of each swapped module to its kind. Printing it gives a summary.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    swaps = Swaps()
    for name, module in model.named_modules():
        if kind := _swap(module):
            swaps[name] = kind
    return swaps
