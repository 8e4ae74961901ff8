"""AutoUAVFormer's transformer encoder, which runs any architecture that fits its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.trained import resize
from uavkernels.nn import SlicedAttention, SlicedLayerNorm, SlicedLinear


class EncoderLayer(nn.Module):
    def __init__(self, width: int, mlp_ratio: int) -> None:
        super().__init__()
        self.attention_norm = SlicedLayerNorm(width)
        self.attention = SlicedAttention(width)
        self.mlp_norm = SlicedLayerNorm(width)
        self.expand = SlicedLinear(width, mlp_ratio * width)
        self.contract = SlicedLinear(mlp_ratio * width, width)

    def forward(self, x: Tensor, position: Tensor, mlp_ratio: int, heads: int) -> Tensor:
        width = x.shape[-1]
        x = x + self.attention(self.attention_norm(x), heads, position)
        return x + self.contract(F.gelu(self.expand(self.mlp_norm(x), mlp_ratio * width)), width)


class SearchableEncoder(nn.Module):
    def __init__(self, channels: int, largest: Architecture, position_grid: int) -> None:
        super().__init__()
        self.channels, self.position_grid = channels, position_grid
        self.enter = SlicedLinear(channels, largest.width)
        self.position = nn.Parameter(0.02 * torch.randn(position_grid**2, largest.width))
        self.layers = nn.ModuleList(EncoderLayer(largest.width, m) for m in largest.mlp_ratios)
        self.norm = SlicedLayerNorm(largest.width)
        self.leave = SlicedLinear(largest.width, channels)

    def forward(self, x: Tensor, architecture: Architecture) -> Tensor:
        position: Tensor = self.position
        if x.shape[2:] != (self.position_grid, self.position_grid):
            table = position.T.unflatten(1, (self.position_grid, -1))[None]
            position = to_tokens(resize(table, x))[0]
        tokens = self.enter(to_tokens(x), architecture.width)
        for index, genes in enumerate(
            zip(architecture.mlp_ratios, architecture.heads, strict=True)
        ):
            tokens = self.layers[index](tokens, position, *genes)
        return to_map(self.leave(self.norm(tokens)), x)

    def count_parameters(self, architecture: Architecture) -> int:
        """Return the size of an encoder built for just this architecture. Heads do not count."""
        e = architecture.width
        layers = sum((4 + 2 * m) * e * e + (9 + m) * e for m in architecture.mlp_ratios)
        return layers + (2 * self.channels + self.position_grid**2 + 3) * e + self.channels
