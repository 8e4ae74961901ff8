"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import empty_map, in_types_of, view


def _is_pointwise(weight: Tensor) -> bool:
    return weight.shape[2:] == (1, 1)


def _inputs(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> list[Tensor | None]:
    weight_shape = (*x.shape[:2], 1, 1) if _is_pointwise(weight) else x.shape
    return [
        x.float(),
        None if value is None else value.float(),
        weight.float().expand(weight_shape),
        alpha.float()[None, :, None, None],
        beta.float()[None, :, None, None],
    ]


def forward(x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None) -> Tensor:
    inputs = _inputs(x, weight, alpha, beta, value)
    out = empty_map(x, torch.float32)
    if _is_pointwise(weight):
        kernel = extension.kernels.pointwise_attention_forward
    else:
        kernel = extension.kernels.spectral_attention_forward
    kernel(*map(view, [*inputs, out]), torch.get_num_threads())
    return out.to(x.dtype)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> list[Tensor]:
    inputs = [grad.float(), *_inputs(x, weight, alpha, beta, value)]
    grad_x = empty_map(x, torch.float32)
    grad_value = None if value is None else empty_map(value, torch.float32)
    batch, channels, height, _ = x.shape
    row_sums = grad_x.new_empty(batch, height, 3, channels)
    if _is_pointwise(weight):
        kernel, grad_weight = extension.kernels.pointwise_attention_backward, None
    else:
        kernel = extension.kernels.spectral_attention_backward
        grad_weight = empty_map(weight if weight.shape == x.shape else x, torch.float32)
    outputs = [grad_x, grad_value, grad_weight, row_sums.permute(0, 3, 1, 2)]
    kernel(*map(view, inputs + outputs), torch.get_num_threads())

    sums = row_sums.sum(1)
    if grad_weight is None:
        grad_weight = sums[:, 2, :, None, None]
    if _is_pointwise(weight) or weight.shape != x.shape:
        grad_weight = empty_map(weight, torch.float32).copy_(grad_weight.sum_to_size(weight.shape))
    grads = [grad_x, grad_weight, sums[:, 0].sum(0), sums[:, 1].sum(0)]
    grads += [] if grad_value is None else [grad_value]
    return in_types_of(grads, x, weight, alpha, beta, value)
