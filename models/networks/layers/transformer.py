"""Attention and feed-forward blocks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.layers.conv import Activation
from uavkernels.models.networks.layers.reshaping import to_map, to_tokens
from uavkernels.models.networks.layers.trained import Linear
from uavkernels.models.networks.layers.windows import in_windows


def mlp(*widths: int, activation: Activation = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


class SelfAttention(nn.Module):
    """Multi-head attention whose positions are added to queries and keys, not to values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))
        for layer in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None = None) -> Tensor:
        placed = x + position
        query, key, value = (
            tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for tokens in (self.query(placed), self.key(placed), self.value(x))
        )
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        return self.output(attended.transpose(1, 2).flatten(2))


def sine_cosine_positions(x: Tensor) -> Tensor:
    """Return the position encodings of a map's pixels, of shape (H * W, C)."""
    _, channels, height, width = x.shape
    frequencies = 1e4 ** -(torch.arange(channels // 4, device=x.device) / (channels // 4))
    grid = torch.meshgrid(
        *(torch.arange(n, device=x.device) for n in (height, width)), indexing="ij"
    )
    rows, columns = (axis.flatten()[:, None] * frequencies for axis in grid)
    return torch.cat([rows.sin(), rows.cos(), columns.sin(), columns.cos()], dim=1).to(x.dtype)


class AIFI(nn.Module):
    """One post-norm encoder layer over a map's pixels, or over each `window` of them."""

    def __init__(
        self, width: int, heads: int, feedforward_width: int, window: int | None = None
    ) -> None:
        super().__init__()
        self.window = window
        self.attention = SelfAttention(width, heads)
        self.attention_norm = nn.LayerNorm(width)
        self.feedforward = mlp(width, feedforward_width, width, activation=nn.GELU)
        self.feedforward_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return in_windows(self._encode, x, self.window)

    def _encode(self, x: Tensor) -> Tensor:
        tokens = to_tokens(x)
        tokens = self.attention_norm(tokens + self.attention(tokens, sine_cosine_positions(x)))
        return to_map(self.feedforward_norm(tokens + self.feedforward(tokens)), x)
