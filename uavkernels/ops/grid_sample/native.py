"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import (
    channels_last,
    empty_channels_last,
    empty_map,
    in_types_of,
    laid_out_like,
    view,
)


def forward(x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None) -> Tensor:
    x32 = channels_last(x)
    inputs = [
        x32,
        offsets.float(),
        None if gate is None else gate.float(),
        None if add_to is None else channels_last(add_to),
    ]
    out = empty_channels_last(x32)
    extension.kernels.grid_sample_forward(*map(view, [*inputs, out]), torch.get_num_threads())
    return laid_out_like(out, x)


def backward(
    grad: Tensor, x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None
) -> list[Tensor]:
    x32 = channels_last(x)
    inputs = [channels_last(grad), x32, offsets.float(), None if gate is None else gate.float()]
    grad_x, grad_offsets = empty_channels_last(x32), empty_map(offsets, torch.float32)
    grad_gate = None if gate is None else empty_map(gate, torch.float32)
    extension.kernels.grid_sample_backward(
        *map(view, [*inputs, grad_x, grad_offsets, grad_gate]), torch.get_num_threads()
    )
    grads = [laid_out_like(grad_x, x), grad_offsets]
    return in_types_of(grads if grad_gate is None else [*grads, grad_gate], x, offsets, gate)
