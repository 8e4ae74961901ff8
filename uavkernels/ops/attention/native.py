"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.attention.outputs import empty_gradients, empty_outputs
from uavkernels.ops.buffers import as_rows, as_type, in_types_of, view


def forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs = [as_rows(tensor) for tensor in (query, key, value)]
    outputs = empty_outputs(inputs[0], key, value, scale)
    extension.kernels.attention_forward(
        *map(view, inputs), scale, *map(view, outputs), torch.get_num_threads()
    )
    return as_type(outputs[0], query.dtype), outputs[1]


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    out: Tensor,
    softmax: Tensor,
) -> list[Tensor]:
    inputs = [as_rows(tensor) for tensor in (grad, query, key, value, out, softmax)]
    grads = empty_gradients(*inputs)
    extension.kernels.attention_backward(
        *map(view, inputs), scale, *map(view, grads), torch.get_num_threads()
    )
    return in_types_of(grads, query, key, value)
