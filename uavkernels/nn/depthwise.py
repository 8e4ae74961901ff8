"""Parallel depthwise convolutions as one layer."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.types import Device

from uavkernels import ops


def merge_weights(weights: Sequence[Tensor], dilations: Sequence[int], identity: bool) -> Tensor:
    """Return the one dense kernel that equals these branches."""
    branches = list(zip(weights, dilations, strict=True))
    reach_y, reach_x = (max(w.shape[axis] // 2 * d for w, d in branches) for axis in (2, 3))
    merged = weights[0].new_zeros(len(weights[0]), 1, 2 * reach_y + 1, 2 * reach_x + 1)
    for weight, step in branches:
        y, x = weight.shape[2] // 2 * step, weight.shape[3] // 2 * step
        rows = slice(reach_y - y, reach_y + y + 1, step)
        columns = slice(reach_x - x, reach_x + x + 1, step)
        merged[..., rows, columns] += weight
    merged[..., reach_y, reach_x] += identity
    return merged


class MultiKernelDepthwiseConv2d(nn.Module):
    """Adds up parallel depthwise convolutions, each with stride 1 and "same" padding.

    Each branch is initialised as an `nn.Conv2d` would be.

    Args:
        channels: The number of channels, C.
        kernel_sizes: Each branch's side, or its (height, width). All sides must be odd.
        dilations: Each branch's dilation. By default all are 1.
        bias: Whether each branch has a bias.
        identity: Whether to add the input itself to the sum.
        device: Where to put the parameters.
        dtype: The parameters' type.
    """

    def __init__(
        self,
        channels: int,
        kernel_sizes: Sequence[int | tuple[int, int]] = (3, 5, 7),
        *,
        dilations: Sequence[int] | None = None,
        bias: bool = True,
        identity: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        branches = [
            nn.Conv2d(
                channels, channels, size, groups=channels, bias=bias, device=device, dtype=dtype
            )
            for size in kernel_sizes
        ]
        self.weights = nn.ParameterList(branch.weight for branch in branches)
        self.biases = nn.ParameterList(branch.bias for branch in branches) if bias else None
        self.dilations = [1] * len(branches) if dilations is None else list(dilations)
        self.identity = identity

    def reset_parameters(self) -> None:
        """Draw each branch's weight and bias anew, as an `nn.Conv2d` does."""
        for i, weight in enumerate(self.weights):
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
            if self.biases is not None:
                bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
                nn.init.uniform_(self.biases[i], -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve a map.

        Args:
            x: The map, of shape (B, C, H, W).

        Returns:
            The sum of the branches, of shape (B, C, H, W).
        """
        return ops.multi_kernel_depthwise_conv2d(
            x,
            list(self.weights),
            None if self.biases is None else list(self.biases),
            dilations=self.dilations,
            identity=self.identity,
        )

    @torch.no_grad()
    def merge(self) -> Self:
        """Fold the branches and the identity into one dense kernel, in place.

        Returns:
            This layer, which gives the same result from one weight and at most one bias.
        """
        self.weights = nn.ParameterList(
            [merge_weights(list(self.weights), self.dilations, self.identity)]
        )
        if self.biases is not None:
            self.biases = nn.ParameterList([sum(self.biases)])
        self.dilations, self.identity = [1], False
        return self

    def extra_repr(self) -> str:
        return f"dilations={self.dilations}, identity={self.identity}"
