"""The inverted residual mobile block of EMO (Zhang et al., 2023), with no expansion."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.models.networks.layers.conv import DepthwiseNorm
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.windows import in_windows

HEAD_WIDTH, WINDOW_SIDE = 64, 7


class IRMB(nn.Module):
    """Attention within small windows, then a depthwise convolution, in one residual branch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_width = math.gcd(channels, HEAD_WIDTH)
        self.norm = nn.BatchNorm2d(channels)
        self.query, self.key, self.value = (
            nn.Linear(channels, channels, bias=False) for _ in range(3)
        )
        self.local = DepthwiseNorm(channels, 3)
        self.output = nn.Conv2d(channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        attended = in_windows(self._attend, self.norm(x), WINDOW_SIDE)
        return x + self.output(attended + self.local(attended))

    def _attend(self, x: Tensor) -> Tensor:
        tokens = to_tokens(x)
        parts = self.query(tokens), self.key(tokens), tokens
        heads = (part.unflatten(2, (-1, self.head_width)) for part in parts)
        return to_map(F.relu(self.value(ops.multi_head_attention(*heads).flatten(2))), x)
