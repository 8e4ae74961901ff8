"""Layers that run at any width up to the one they were built with."""

import torch
from torch import Tensor, nn

from uavkernels import ops


class SlicedLinear(nn.Linear):
    def forward(self, x: Tensor, out_features: int | None = None) -> Tensor:
        return ops.sliced_linear(x, self.weight, self.bias, out_features)


class SlicedLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return ops.sliced_layer_norm(x, self.weight, self.bias, self.eps)


class SlicedAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        bound = width**-0.5  # As for nn.Linear.
        self.qkv_weight = nn.Parameter(torch.empty(3, width, width).uniform_(-bound, bound))
        self.qkv_bias = nn.Parameter(torch.zeros(3, width))
        self.out_weight = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.out_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, num_heads: int, position: Tensor | None = None) -> Tensor:
        parameters = self.qkv_weight, self.qkv_bias, self.out_weight, self.out_bias
        return ops.sliced_attention(x, *parameters, num_heads, position=position)
