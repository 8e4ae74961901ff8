"""The shortcuts that someone might take in plain PyTorch. They are the strongest rivals."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.nn.depthwise import merge_weights
from uavkernels.workloads.published import widened


def merged_convolution(
    x: Tensor, weights: Sequence[Tensor], biases: list[Tensor], dilations: list[int], identity: bool
) -> Tensor:
    """Run one merged convolution. Like our op, it merges at each call, so the branches learn."""
    merged = merge_weights(weights, dilations, identity)
    return F.conv2d(x, merged, sum(biases[1:], biases[0]), padding="same", groups=len(merged))


def _fast_length(least: int) -> int:
    """Return the first length from `least` on whose only prime factors are 2, 3 and 5."""
    # Just those lengths divide a high power of 30.
    return next(length for length in itertools.count(least) if pow(30, 64, length) == 0)


def merged_by_rfft2(
    x: Tensor, weights: Sequence[Tensor], biases: list[Tensor], dilations: list[int], identity: bool
) -> Tensor:
    merged = merge_weights(weights, dilations, identity)[:, 0].flip(1, 2)
    (height, width), top, left = x.shape[2:], merged.shape[1] // 2, merged.shape[2] // 2
    size = _fast_length(height + top), _fast_length(width + left)
    product = torch.fft.rfft2(widened(x), size) * torch.fft.rfft2(widened(merged), size)
    out = torch.fft.irfft2(product, size)[..., top : top + height, left : left + width]
    return (out + sum(biases[1:], biases[0])[:, None, None]).to(x.dtype)


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value)
