"""Calls the op's CPU kernels."""

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import as_float32, as_type, empty_map, in_types_of, vector_view, view


def forward(
    x: Tensor, dilations: list[int], identity: bool, direct_sums: bool, parameters: list[Tensor]
) -> Tensor:
    """Run the CPU kernel. `parameters` holds one weight for each dilation, then the biases."""
    x32 = as_float32(x)
    parameters = [as_float32(parameter).contiguous() for parameter in parameters]
    out = empty_map(x, torch.float32)
    extension.kernels.depthwise_forward(
        view(x32),
        [view(weight) for weight in parameters[: len(dilations)]],
        dilations,
        [vector_view(bias) for bias in parameters[len(dilations) :]],
        identity,
        direct_sums,
        view(out),
        torch.get_num_threads(),
    )
    return as_type(out, x.dtype)


def backward(
    grad: Tensor,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    count = len(dilations)
    grad32, x32 = as_float32(grad), as_float32(x)
    weights = [as_float32(weight).contiguous() for weight in parameters[:count]]
    grad_x = empty_map(x, torch.float32) if for_input else None
    grads = [x32.new_empty(parameter.shape) for parameter in parameters] if for_parameters else []
    extension.kernels.depthwise_backward(
        view(grad32),
        view(x32),
        [view(weight) for weight in weights],
        dilations,
        identity,
        direct_sums,
        view(grad_x),
        [view(weight) for weight in grads[:count]],
        [vector_view(bias) for bias in grads[count:]],
        torch.get_num_threads(),
    )
    grad_x = x.new_empty(0) if grad_x is None else grad_x
    return in_types_of([grad_x, *grads], x, *parameters)
