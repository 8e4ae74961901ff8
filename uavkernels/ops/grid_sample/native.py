"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import as_float32, as_type, empty_map, in_types_of, view

MOST_SAMPLED_PIXELS = 2**30  # The kernels that sample number a map's pixels in 32 bits.


def _widened(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else as_float32(tensor) for tensor in tensors]


def forward(x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None) -> Tensor:
    inputs, out = _widened(x, offsets, gate, add_to), empty_map(x, torch.float32)
    extension.kernels.grid_sample_forward(*map(view, [*inputs, out]), torch.get_num_threads())
    return as_type(out, x.dtype)


def backward(
    grad: Tensor, x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None
) -> list[Tensor]:
    inputs = _widened(grad, x, offsets, gate)
    grad_x, grad_offsets = empty_map(x, torch.float32), empty_map(offsets, torch.float32)
    grad_gate = None if gate is None else empty_map(gate, torch.float32)
    extension.kernels.grid_sample_backward(
        *map(view, [*inputs, grad_x, grad_offsets, grad_gate]), torch.get_num_threads()
    )
    grads = [grad_x, grad_offsets]
    return in_types_of(grads if grad_gate is None else [*grads, grad_gate], x, offsets, gate)
