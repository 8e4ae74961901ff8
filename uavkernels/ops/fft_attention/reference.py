"""The op's formula in plain PyTorch, which the tests and self-checks compare with."""

import torch
from torch import Tensor


def fft_channel_attention(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> Tensor:
    spectrum = torch.fft.fft2(x if value is None else value)
    filtered = torch.fft.ifft2(weight * spectrum).abs()
    return alpha[:, None, None] * filtered + beta[:, None, None] * x
