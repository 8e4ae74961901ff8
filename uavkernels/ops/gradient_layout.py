"""Hands gradients back in layouts that torch's BatchNorm and InstanceNorm read correctly.

On a CPU at batch 1, their backward pass confuses channels-last and contiguous memory if the
gradient is dense in one order and their input in the other (as of torch 2.14). A map that was
flattened into tokens gets just such a gradient from any op that works token by token. The guards
here leave values alone, and only choose the memory layout of an input's gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.torch_internals import is_forward_mode, viewed_tensor


def guard_tokens(tokens: Tensor, axis: int = 1) -> Tensor:
    """Return the tokens, which lie along `axis`, so that their gradient is safe to hand back."""
    is_one_sequence = axis == 0 or tokens.shape[0] == 1
    if not (is_one_sequence and _is_at_risk(tokens)) or is_forward_mode():
        return tokens
    source = viewed_tensor(tokens)
    if source is not None and source.dim() == 4 and source.stride(1) == 1:
        # They are a channels-last map, so its own layout is the safe one.
        return _with_contiguous_gradient(tokens)
    return _GradientByChannel.apply(tokens, axis)


def guard_map(x: Any) -> Any:
    """Return the map (B, C, H, W), or None, so that its gradient has the map's own layout.

    The kernels allocate their gradients that way. The references, and an input that is merely
    added to the result, would pass on whatever layout the result's gradient came in.
    """
    if x is None or x.shape[0] != 1 or not _is_at_risk(x):
        return x
    if x.stride(1) == 1:
        return _with_contiguous_gradient(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return _with_contiguous_gradient(x)


def _with_contiguous_gradient(tensor: Tensor) -> Tensor:
    # The backward pass flattens the gradient too, and copies it only if it must.
    return tensor.flatten().view(tensor.shape)


def _is_at_risk(tensor: Tensor) -> bool:
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked and tensor.is_cpu and not torch.jit.is_tracing()


class _GradientByChannel(torch.autograd.Function):
    """Stores the gradient channel by channel, with a gap after each.

    That is a contiguous map's order. Tokens that were copied, as by `cat`, no longer show which
    layout their map had, but with gaps the gradient is dense in neither and is read by its strides.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tokens: Tensor, axis: int) -> Tensor:
        return tokens.view_as(tokens)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.axis = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        by_token = grad.movedim(ctx.axis, 0)
        # A spare token becomes the gaps. Torch transposes a whole matrix fastest.
        matrix = F.pad(by_token.flatten(1), (0, 0, 0, 1))
        with_gaps = matrix.T.contiguous().T[:-1]
        return with_gaps.view(by_token.shape).movedim(0, ctx.axis), None
