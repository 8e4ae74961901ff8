"""The shortcuts that someone might take in plain PyTorch. They are the strongest rivals."""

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


def merged_by_rfft2(
    x: Tensor, weights: Sequence[Tensor], biases: list[Tensor], dilations: list[int], identity: bool
) -> Tensor:
    from scipy.fft import next_fast_len  # The base install has no SciPy.

    merged = merge_weights(weights, dilations, identity)[:, 0].flip(1, 2)
    (height, width), top, left = x.shape[2:], merged.shape[1] // 2, merged.shape[2] // 2
    size = next_fast_len(height + top, real=True), next_fast_len(width + left, real=True)
    product = torch.fft.rfft2(widened(x), size) * torch.fft.rfft2(widened(merged), size)
    out = torch.fft.irfft2(product, size)[..., top : top + height, left : left + width]
    return (out + sum(biases[1:], biases[0])[:, None, None]).to(x.dtype)


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value)
