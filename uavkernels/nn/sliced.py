"""Layers that run at any width up to the one they were built with."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.types import Device

from uavkernels import ops


class SlicedLinear(nn.Linear):
    """Applies a linear map at any size up to its own. It is built as an `nn.Linear` is.

    Attributes:
        in_features: The largest input width.
        out_features: The largest output width.
        bias: The bias, or None if it was built with `bias=False`.
    """

    def forward(self, x: Tensor, out_features: int | None = None) -> Tensor:
        """Apply the leading rows and columns of the weight.

        Args:
            x: The input, of shape (..., e), where e is at most `in_features`.
            out_features: The output's width. By default it is the largest.

        Returns:
            The output, of shape (..., out_features).
        """
        return ops.sliced_linear(x, self.weight, self.bias, out_features)


class SlicedLayerNorm(nn.LayerNorm):
    """Applies LayerNorm at any width up to its own. It is built as an `nn.LayerNorm` is.

    Attributes:
        normalized_shape: The largest width.
        eps: A small number that is added to the variance.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalise the last dimension, with the leading part of the weight and bias.

        Args:
            x: The input, of shape (..., e), where e is at most the layer's width.

        Returns:
            The normalised input, of shape (..., e).
        """
        return ops.sliced_layer_norm(x, self.weight, self.bias, self.eps)


class SlicedAttention(nn.Module):
    """Applies multi-head self-attention at any width up to its own, with any number of heads.

    Args:
        width: The largest width, E.
        device: Where to put the parameters.
        dtype: The parameters' type.
    """

    def __init__(
        self, width: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        empty = partial(torch.empty, device=device, dtype=dtype)
        self.qkv_weight = nn.Parameter(empty(3, width, width))
        self.qkv_bias = nn.Parameter(empty(3, width))
        self.out_weight = nn.Parameter(empty(width, width))
        self.out_bias = nn.Parameter(empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights anew, as an `nn.Linear` does, and set the biases to zero."""
        bound = len(self.out_weight) ** -0.5
        for weight, bias in ((self.qkv_weight, self.qkv_bias), (self.out_weight, self.out_bias)):
            nn.init.uniform_(weight, -bound, bound)
            nn.init.zeros_(bias)

    def forward(self, x: Tensor, num_heads: int, position: Tensor | None = None) -> Tensor:
        """Let every token attend to all tokens.

        Args:
            x: The tokens, of shape (B, N, e), where e is at most E.
            num_heads: The number of heads. It must divide e.
            position: A position table, of shape (N, E). Its first e / num_heads columns are added
                to every head's queries and keys.

        Returns:
            The new tokens, of shape (B, N, e).
        """
        parameters = self.qkv_weight, self.qkv_bias, self.out_weight, self.out_bias
        return ops.sliced_attention(x, *parameters, num_heads, position=position)
