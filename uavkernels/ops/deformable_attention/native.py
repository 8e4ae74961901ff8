"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import as_rows, in_types_of, view
from uavkernels.ops.deformable_attention.levels import triples


def _inputs(value: Tensor, locations: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return as_rows(value), as_rows(locations.contiguous()), as_rows(weights.contiguous())


def forward(value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]) -> Tensor:
    value32, locations32, weights32 = _inputs(value, locations, weights)
    batch, queries, heads, _ = weights.shape
    out = value32.new_empty(batch, queries, heads * value.shape[3])
    extension.kernels.deformable_attention_forward(
        view(value32),
        triples(levels),
        view(locations32),
        view(weights32),
        view(out.unflatten(2, (heads, -1))),
        torch.get_num_threads(),
    )
    return out.to(value.dtype)


def backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> list[Tensor]:
    grad32 = as_rows(grad.unflatten(2, value.shape[2:]))
    value32, locations32, weights32 = _inputs(value, locations, weights)
    grads = [value32.new_empty(tensor.shape) for tensor in (value, locations, weights)]
    extension.kernels.deformable_attention_backward(
        view(grad32),
        view(value32),
        triples(levels),
        view(locations32),
        view(weights32),
        *(view(gradient.flatten(3)) for gradient in grads),
        torch.get_num_threads(),
    )
    return in_types_of(grads, value, locations, weights)
