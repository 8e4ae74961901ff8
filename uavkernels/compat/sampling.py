"""The CPU kernels under `grid_sample` and `deform_conv2d`, and the calls that they can take."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from uavkernels.ops import dispatch, extension
from uavkernels.ops.buffers import empty_map, view
from uavkernels.ops.grid_sample.native import MOST_SAMPLED_PIXELS
from uavkernels.ops.library import as_op
from uavkernels.ops.torch_internals import is_transformed

PADDING_MODES = ("zeros", "border", "reflection")  # In the order of torch's numbers, and ours.


class Units(IntEnum):
    """Says what a place's x and y mean. The last two run from -1 to 1 across the map."""

    PIXELS = 0
    EDGE_TO_EDGE = 1
    CENTRE_TO_CENTRE = 2


def suits_cpu_kernel(*tensors: Any) -> bool:
    """Return whether these are plain float32 CPU tensors, in a call that nothing records."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    return all(map(_is_plain, tensors)) and dispatch.select(tensors[0], ()) == "cpu"


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
        and tensor.shape[-2:].numel() < MOST_SAMPLED_PIXELS
    )


def is_within(tensor: Tensor, limit: float) -> bool:
    """Return whether every element is smaller than the limit in magnitude. NaN is not."""
    least, most = tensor.detach().aminmax()
    return -limit < least.item() and most.item() < limit


def _sample(x: Tensor, places: Tensor, gate: Tensor | None, units: int, padding: int) -> Tensor:
    """Sample x (B, C, H, W) at places (B, 2, h, w), times a gate (B, 1, h, w), to (B, C, h, w)."""
    out = x.new_empty(*x.shape[:2], *places.shape[2:])
    extension.kernels.resample_forward(
        view(x), view(places), view(gate), units, padding, view(out), torch.get_num_threads()
    )
    return out


def _differentiate(
    grad: Tensor,
    x: Tensor,
    places: Tensor,
    gate: Tensor | None,
    units: int,
    padding: int,
    for_map: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the places and the gate. One that is not wanted is None."""
    grads: Any = (
        x.new_empty(x.shape) if for_map else None,
        empty_map(places),
        None if gate is None else empty_map(gate),
    )
    inputs = map(view, (grad, x, places, gate))
    extension.kernels.resample_backward(
        *inputs, units, padding, *map(view, grads), torch.get_num_threads()
    )
    return grads


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Multiply (G, M, K) by (B, G, K, N). On AMD's processors that is twice as fast as torch."""
    out = right.new_empty(*right.shape[:2], left.shape[1], right.shape[3])
    left = left.expand(len(right), -1, -1, -1)
    extension.kernels.matrix_product(*map(view, (left, right, out)), torch.get_num_threads())
    return out


sample = as_op("resample", _sample)
differentiate = as_op("resample_backward", _differentiate)
multiply = as_op("matrix_product", _multiply)
