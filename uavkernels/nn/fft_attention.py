import torch
from torch import Tensor, nn

from uavkernels import ops


class FFTChannelAttention(nn.Module):
    """alpha * |ifft2(weight * fft2(value))| + beta * x. It learns alpha from 0 and beta from 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor, weight: Tensor, value: Tensor | None = None) -> Tensor:
        return ops.fft_channel_attention(x, weight, self.alpha, self.beta, value=value)
