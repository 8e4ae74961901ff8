import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import as_rows, view


def empty_outputs(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and two numbers for each query from which the backward redoes its softmax."""
    out, softmax = (
        query.new_empty(*query.shape[:3], width, dtype=torch.float32)
        for width in (value.shape[3], 2)
    )
    return out, softmax


def empty_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object
) -> list[Tensor]:
    return [like.new_empty(like.shape, dtype=torch.float32) for like in (query, key, value)]


def forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs = [as_rows(tensor) for tensor in (query, key, value)]
    outputs = empty_outputs(query, key, value, scale)
    extension.kernels.attention_forward(
        *map(view, inputs), scale, *map(view, outputs), torch.get_num_threads()
    )
    return outputs


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    softmax: Tensor,
    scale: float,
) -> list[Tensor]:
    inputs = [as_rows(tensor) for tensor in (grad, query, key, value, out, softmax)]
    grads = empty_gradients(grad, query, key, value)
    extension.kernels.attention_backward(
        *map(view, inputs), scale, *map(view, grads), torch.get_num_threads()
    )
    return grads
