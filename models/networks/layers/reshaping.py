"""Changes of shape. Maps are channels-last, for which tokens are only a view."""

import torch.nn.functional as F
from torch import Tensor


def to_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def space_to_depth(x: Tensor) -> Tensor:
    """Stack each 2x2 block's pixels as channels, in the order (0, 0), (1, 0), (0, 1), (1, 1)."""
    phases = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return phases.permute(0, 2, 4, 5, 3, 1).flatten(3).permute(0, 3, 1, 2)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)
