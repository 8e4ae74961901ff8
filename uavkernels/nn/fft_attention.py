"""FFT channel attention as a layer."""

import torch
from torch import Tensor, nn
from torch.types import Device

from uavkernels import ops


class FFTChannelAttention(nn.Module):
    """Filters each channel's frequencies: `alpha * abs(ifft2(weight * fft2(value))) + beta * x`.

    It learns `alpha` from 0 and `beta` from 1, so it starts as the identity.

    Args:
        channels: The number of channels, C.
        device: Where to put the parameters.
        dtype: The parameters' type.
    """

    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.beta = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the layer the identity again."""
        nn.init.zeros_(self.alpha)
        nn.init.ones_(self.beta)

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
