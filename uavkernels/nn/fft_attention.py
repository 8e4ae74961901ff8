"""FFT channel attention as a layer."""

import torch
from torch import Tensor, nn

from uavkernels import ops


class FFTChannelAttention(nn.Module):
    """Filters each channel's frequencies: `alpha * abs(ifft2(weight * fft2(value))) + beta * x`.

    It learns `alpha` from 0 and `beta` from 1, so it starts as the identity.

    Args:
        channels: The number of channels, C.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor, weight: Tensor, value: Tensor | None = None) -> Tensor:
        """Filter a map.

        Args:
            x: The map, of shape (B, C, H, W).
            weight: The real factor of each frequency, which broadcasts to (B, C, H, W).
            value: The map to filter, of shape (B, C, H, W). By default it is `x`.

        Returns:
            A map of shape (B, C, H, W).
        """
        return ops.fft_channel_attention(x, weight, self.alpha, self.beta, value=value)
