"""Deformable resampling as a layer."""

import torch
from torch import Tensor, nn
from torch.types import Device

from uavkernels import ops


class DeformableGridSample(nn.Module):
    """Resamples a map at shifted pixels. It has no parameters.

    Args:
        device: It has no effect, and lets code build all layers alike.
        dtype: It has no effect either.
    """

    def __init__(self, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()

    def reset_parameters(self) -> None:
        """Do nothing, as the layer has no parameters."""

    def forward(
        self, x: Tensor, offsets: Tensor, gate: Tensor | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """Compute `gate * sample(x, pixel + offset) + add_to`.

        Args:
            x: The map, of shape (B, C, H, W).
            offsets: The shifts, of shape (B, 2G, H, W). They are (dx, dy) in pixels, for each of G
                equal groups of channels.
            gate: A factor for each pixel, of shape (B, 1, H, W). By default it is 1.
            add_to: A map to add, of shape (B, C, H, W). It is not modified.

        Returns:
            A map of shape (B, C, H, W).
        """
        return ops.deformable_grid_sample(x, offsets, gate, add_to=add_to)
