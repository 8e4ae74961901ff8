import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.attention.outputs import empty_gradients, empty_outputs
from uavkernels.ops.buffers import as_rows, view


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
    scale: float,
    out: Tensor,
    softmax: Tensor,
) -> list[Tensor]:
    inputs = [as_rows(tensor) for tensor in (grad, query, key, value, out, softmax)]
    grads = empty_gradients(grad, query, key, value)
    extension.kernels.attention_backward(
        *map(view, inputs), scale, *map(view, grads), torch.get_num_threads()
    )
    return grads
