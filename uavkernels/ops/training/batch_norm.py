"""BatchNorm by the batch's own statistics, with what follows it in the same pass."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import channels_last, empty_channels_last, view
from uavkernels.ops.convolution.activations import NAMES
from uavkernels.ops.library import as_op
from uavkernels.ops.training.shared import optional_vector, refuse_second_derivative


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    momentum: float,
    eps: float,
    activation: str | None = None,
    affine: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    """Normalise a map as `F.batch_norm` does in training, then activate, scale and shift it.

    Args:
        x: The map, of shape (B, C, H, W), with more than one pixel in all.
        weight: Each channel's scale, of shape (C,).
        bias: Each channel's shift, of shape (C,).
        running: The running mean and variance, each of shape (C,). They are updated.
        momentum: The share of the way that those move towards the batch's.
        eps: A small number that is added to the variance.
        activation: "relu", "silu", or None for no activation.
        affine: A scale and a shift for the activation's result, each of one element.

    Returns:
        A channels-last map of x's shape.
    """
    settings = *running, momentum, eps, NAMES.index(activation)
    return _BatchNorm.apply(x, weight, bias, *affine, settings)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor]:
    out, moments = empty_channels_last(x), x.new_empty(2 * x.shape[1])
    extension.kernels.batch_norm_forward(
        *(view(x), *map(optional_vector, (weight, bias, mean, variance))),
        *(momentum, eps, activation, optional_vector(scale), optional_vector(shift)),
        *(view(out), optional_vector(moments), torch.get_num_threads()),
    )
    return out, moments


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor,
    scale: Tensor | None,
    activation: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    grad, grad_x = channels_last(grad), empty_channels_last(x)
    others: Any = [None if t is None else torch.empty_like(t) for t in (weight, bias, scale, scale)]
    extension.kernels.batch_norm_backward(
        *(view(grad), view(x), *map(optional_vector, (weight, bias, moments)), activation),
        *(optional_vector(scale), view(grad_x), *map(optional_vector, others)),
        torch.get_num_threads(),
    )
    grads: Any = grad_x, *others
    return grads


_forward_op = as_op("trained_batch_norm", _forward, changes=("mean", "variance"))
_backward_op = as_op("trained_batch_norm_backward", _backward)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        settings: tuple[Tensor, Tensor, float, float, int],
    ) -> Tensor:
        x = channels_last(x)
        out, moments = _forward_op(x, weight, bias, scale, shift, *settings)
        ctx.save_for_backward(x, weight, bias, moments, scale)
        ctx.activation = settings[-1]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return *_backward_op(grad, *ctx.saved_tensors, ctx.activation), None
