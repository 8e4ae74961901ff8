"""Hands gradients back in layouts that torch's BatchNorm and InstanceNorm read correctly.

On a CPU at batch 1, their backward pass confuses channels-last and contiguous memory if the
gradient is dense in one order and their input in the other (as of torch 2.14). A map that was
flattened into tokens gets just such a gradient from any op that works token by token. The guards
here leave values alone, and only choose the memory layout of a gradient.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.torch_internals import is_forward_mode, viewed_tensor

_CHOOSES_ITS_OWN_LAYOUT = re.compile("Convolution|[Mm]mBackward|AccumulateGrad")
_SEEN = "uavkernels.guarded"


def guard_tokens(tokens: Tensor, axis: int = 1) -> Tensor:
    """Return the tokens, which lie along `axis`, so that their gradient is safe to hand back."""
    is_one_sequence = axis == 0 or tokens.shape[0] == 1
    if not (is_one_sequence and _is_at_risk(tokens)) or is_forward_mode():
        return tokens
    if not torch.compiler.is_compiling():
        _guard_norms_before(tokens)
        return tokens
    # A compiled graph can't see what came before it, so it hands back the likeliest safe layout.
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


def _guard_norms_before(tokens: Tensor) -> None:
    """Find the norms whose gradient would inherit the tokens' layout, and lay it out anew there."""
    waiting: list[Any] = [tokens.grad_fn]  # Torch types a node's metadata wrongly, as a method.
    while waiting:
        node = waiting.pop()
        if node is None or _CHOOSES_ITS_OWN_LAYOUT.search(node.name()) or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        if "BatchNorm" in node.name():  # InstanceNorm runs as one too.
            node.register_prehook(_as_plain_channels_last)
        else:
            waiting += [earlier for earlier, _ in node.next_functions]


def _as_plain_channels_last(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """With its usual batch stride, a channels-last gradient is read rightly for any input."""
    gradient, *others = gradients
    if gradient is None or gradient.dim() != 4:
        return gradients
    by_pixel = gradient.permute(0, 2, 3, 1)
    return by_pixel.flatten().view(by_pixel.shape).permute(0, 3, 1, 2), *others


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
