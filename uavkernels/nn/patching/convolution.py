"""Runs a depthwise `nn.Conv2d` on our kernel, at the sizes where that is faster."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from uavkernels import ops
from uavkernels.nn.patching.calls import is_plain_input

# The sizes from which our depthwise kernel beats torch's. Those for a GPU are estimates.
LEAST_TAPS_TRAINED = 25
LEAST_DILATED_TAPS_TRAINED = 9
LEAST_TAPS_ON_CPU = 81
LEAST_PRODUCTS_ON_CPU = 10**7
LEAST_TAPS_ON_GPU = 121
# A strip is a kernel of one row. Torch is slow on those, but as fast as we are on one column.
LEAST_STRIP_TRAINED = 7
LEAST_STRIP_ON_CPU = 11
LEAST_STRIP_PRODUCTS_ON_CPU = 5 * 10**4


class DepthwiseConv2d(nn.Conv2d):
    """Runs a call on our kernel if that suits it and is faster, and otherwise on torch's.

    It decides at each call, as the layer's settings and parameters may change after `patch`.
    """

    class_before_patching = nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        if not (is_plain_input(x) and _suits_our_kernel(self) and _is_faster(self, x)):
            return nn.Conv2d.forward(self, x)
        if _has_channels_last_weight(self):  # Torch's result follows such a weight too.
            x = x.contiguous(memory_format=torch.channels_last)
        # Direct sums round as torch's do. An FFT would turn exact zeros into noise of either sign.
        return ops.multi_kernel_depthwise_conv2d(
            x, [self.weight], [self.bias], dilations=self.dilation[:1], direct_sums=True
        )


def _has_channels_last_weight(conv: nn.Conv2d) -> bool:
    return conv.weight.stride(1) == 1


def _is_faster(conv: nn.Conv2d, x: Tensor) -> bool:
    height, width = conv.weight.shape[2:]
    taps = height * width
    if x.is_cuda:
        return taps >= LEAST_TAPS_ON_GPU
    if torch.is_grad_enabled() and conv.weight.requires_grad:
        return True
    is_channels_last = x.stride(1) == 1 or _has_channels_last_weight(conv)
    if height == 1 and not is_channels_last:
        return width >= LEAST_STRIP_ON_CPU and _reaches(LEAST_STRIP_PRODUCTS_ON_CPU, taps, x)
    return taps >= LEAST_TAPS_ON_CPU and _reaches(LEAST_PRODUCTS_ON_CPU, taps, x)


def _reaches(products: int, taps: int, x: Tensor) -> bool:
    # A compiled graph serves many sizes.
    return torch.compiler.is_compiling() or taps * x.numel() >= products


def _suits_our_kernel(conv: nn.Conv2d) -> bool:
    """Return whether the layer is now a large depthwise convolution that keeps the map's size."""
    # A parametrised weight is computed at each reading, which may also change its state.
    if is_parametrized(conv) or conv.weight.dim() != 4:
        return False
    if not isinstance(conv.dilation, tuple) or len(conv.dilation) != 2:
        return False
    (outputs, inputs, height, width), step = conv.weight.shape, conv.dilation[0]
    if step > 1:
        least_taps = LEAST_DILATED_TAPS_TRAINED
    else:
        least_taps = LEAST_STRIP_TRAINED if height == 1 else LEAST_TAPS_TRAINED
    return (
        inputs == 1
        and 1 < outputs == conv.groups
        and (conv.stride, conv.dilation, conv.padding_mode) == ((1, 1), (step, step), "zeros")
        and height % 2 == width % 2 == 1
        and conv.padding in ("same", (height // 2 * step, width // 2 * step))
        and height * width >= least_taps
    )


def swap(module: nn.Module) -> str | None:
    """Swap our kernel into the module if it suits, and say what kind of module that is."""
    # A subclass, or a `forward` set on the instance, may compute anything.
    if type(module) is not nn.Conv2d or "forward" in vars(module) or not _suits_our_kernel(module):
        return None
    module.__class__ = DepthwiseConv2d
    height, width = module.weight.shape[2:]
    kind = f"{height}x{width} depthwise convolution"
    if height * width >= LEAST_TAPS_ON_GPU:
        return kind
    if height * width >= (LEAST_STRIP_ON_CPU if height == 1 else LEAST_TAPS_ON_CPU):
        return f"{kind}, on a CPU"
    return f"{kind}, when trained on a CPU"
