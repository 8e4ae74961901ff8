"""PyTorch's plain layers, on our own kernels while they are trained on a CPU.

Those take half the time or less. A layer that has a forward hook is always called as it is.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.ops import gpu_batch_norm, training
from uavkernels.ops.torch_internals import has_forward_hooks

LEAST_PRODUCTS = 10**6  # Below that, a linear map gains less than the call costs.
_ACTIVATION_NAMES: dict[type, str | None] = {nn.Identity: None, nn.ReLU: "relu", nn.SiLU: "silu"}
_NOTHING = nn.Identity()


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _on_our_kernel(self, x) if _suits_our_kernel(self, x) else super().forward(x)


class DoublingConv2d(nn.Conv2d):
    """A 3x3 convolution to four times the channels, and then `nn.PixelShuffle(2)`."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 4 * channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if not _suits_our_kernel(self, x):
            return F.pixel_shuffle(super().forward(x), 2)
        # With its outputs sorted by their place in a 2x2 block, the shuffle copies whole pixels.
        weight, bias = (
            own.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1) for own in self.parameters()
        )
        blocks = training.conv2d(x, weight, bias, 1, 1).movedim(1, 3).unflatten(3, (2, -1))
        batch, channels, height, width = x.shape
        return blocks.transpose(2, 3).reshape(batch, 2 * height, 2 * width, channels).movedim(3, 1)


class Upsample(nn.Upsample):
    """Doubles a map's sides."""

    def __init__(self, mode: str = "nearest") -> None:
        super().__init__(scale_factor=2, mode=mode)

    def forward(self, x: Tensor) -> Tensor:
        size = 2 * x.shape[2], 2 * x.shape[3]
        if training.is_suited(x, x) and max(size) <= training.LONGEST_SIDE:
            return training.interpolate(x, size, self.mode, None, False)
        return super().forward(x)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if self.training else super().forward(x)


def as_trained(layer: Any) -> Linear:
    """Return a `Linear` that shares the parameters of a plain one."""
    twin = Linear(layer.in_features, layer.out_features, device="meta")
    twin.weight, twin.bias = layer.weight, layer.bias
    return twin


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`, for a layer that is being trained."""
    is_suited = training.is_suited(x, weight) and x.shape[-1] == weight.shape[1]
    if is_suited and x.numel() * weight.shape[0] >= LEAST_PRODUCTS:
        return training.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def resize(x: Tensor, like: Tensor, align_corners: bool = False, antialias: bool = False) -> Tensor:
    """Return a map that is resized to the height and width of another."""
    size = like.shape[2], like.shape[3]
    if training.is_suited(x, like) and max(*size, *x.shape[2:]) <= training.LONGEST_SIDE:
        return training.interpolate(x, size, "bilinear", align_corners, antialias)
    return F.interpolate(x, size, mode="bilinear", align_corners=align_corners, antialias=antialias)


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    """Return `conv(x)`, for a layer that must stay a plain `nn.Conv2d` so that it can be fused."""
    if type(conv) is nn.Conv2d and _suits_our_kernel(conv, x) and not has_forward_hooks(conv):
        return _on_our_kernel(conv, x)
    return conv(x)


def normalise(
    norm: Any, x: Tensor, activation: nn.Module = _NOTHING, affine: Any = _NOTHING
) -> Tensor:
    """Return `affine(activation(norm(x)))`. An `affine` has one `scale` and one `bias`.

    It leaves BatchNorm's count of batches alone, which a fixed momentum never reads.
    """
    if not _is_plain_training(norm) or has_forward_hooks(norm):
        return affine(activation(norm(x)))
    weight, running = norm.weight, (norm.running_mean, norm.running_var)
    settings = norm.momentum, norm.eps
    kernels = _batch_norm_kernels(x, weight)
    if kernels is None:
        return affine(activation(F.batch_norm(x, *running, weight, norm.bias, True, *settings)))
    is_watched = has_forward_hooks(activation) or has_forward_hooks(affine)
    if is_watched or type(activation) not in _ACTIVATION_NAMES:
        return affine(activation(kernels.batch_norm(x, weight, norm.bias, running, *settings)))
    name = _ACTIVATION_NAMES[type(activation)]
    after = (None, None) if type(affine) is nn.Identity else (affine.scale, affine.bias)
    return kernels.batch_norm(x, weight, norm.bias, running, *settings, name, after)


def _batch_norm_kernels(x: Tensor, weight: Tensor) -> ModuleType | None:
    if not x.numel() > x.shape[1] == weight.shape[0]:
        return None
    if training.is_suited(x, weight):
        return training
    return gpu_batch_norm if weight.dtype == torch.float32 and gpu_batch_norm.is_suited(x) else None


def _is_plain_training(norm: nn.Module) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and not torch.compiler.is_compiling()
    )


def _suits_our_kernel(conv: Any, x: Tensor) -> bool:
    if not (conv.training and conv.groups == 1 and training.is_suited(x, conv.weight)):
        return False
    side, stride, padding = conv.kernel_size[0], conv.stride[0], conv.padding[0]
    settings = conv.weight.shape[1:], conv.stride, conv.padding, conv.dilation, conv.padding_mode
    return (
        x.dim() == 4
        and settings == ((x.shape[1], side, side), (stride,) * 2, (padding,) * 2, (1, 1), "zeros")
        and training.has_input_gradient(side, stride, padding)
        and min(x.shape[2:]) + 2 * padding >= side
    )


def _on_our_kernel(conv: Any, x: Tensor) -> Tensor:
    return training.conv2d(x, conv.weight, conv.bias, conv.stride[0], conv.padding[0])
