"""Dense convolutions, and linear maps as 1x1 convolutions of one long row of pixels."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import View, channels_last, empty_channels_last, view
from uavkernels.ops.library import as_op
from uavkernels.ops.training.shared import optional_vector, refuse_second_derivative

NO_ACTIVATION = 0


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Return `F.conv2d` as a channels-last map, for a square kernel that `has_input_gradient`."""
    return _Convolution.apply(x, weight, bias, stride, padding)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear`. The last side of x must be the weight's."""
    return _Linear.apply(x, weight, bias)


def has_input_gradient(side: int, stride: int, padding: int) -> bool:
    """Return whether our kernel computes the input's gradient for such a convolution."""
    return (stride == 1 and padding < side) or (side, stride, padding) == (3, 2, 1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    outputs, _, side, _ = weight.shape
    height, width = ((n + 2 * padding - side) // stride + 1 for n in x.shape[2:])
    shape = x.shape[0], outputs, height, width
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    extension.kernels.fused_convolution(
        *(view(x), view(weight), optional_vector(bias), stride, padding, NO_ACTIVATION),
        *(view(out), torch.get_num_threads()),
    )
    return out


def _convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, of_x: bool, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad = channels_last(grad)
    grads: Any = (
        empty_channels_last(x) if of_x else None,
        empty_channels_last(weight),
        weight.new_empty(weight.shape[0]) if of_bias else None,
    )
    views = view(grads[0]), view(grads[1]), optional_vector(grads[2])
    _run_backward(view(grad), view(x), view(weight), stride, padding, *views)
    return grads


def _run_backward(
    grad: View,
    x: View,
    weight: View,
    stride: int,
    padding: int,
    grad_x: View,
    grad_weight: View,
    grad_bias: View,
) -> None:
    kernels, threads = extension.kernels, torch.get_num_threads()
    kernels.convolution_weight_gradient(grad, x, stride, padding, grad_weight, grad_bias, threads)
    if grad_x is not None:
        kernels.convolution_input_gradient(grad, weight, stride, padding, grad_x, threads)


def _as_row_of_pixels(tokens: Tensor | None) -> View:
    if tokens is None:
        return None
    size, width = tokens.numel(), tokens.shape[-1]
    return tokens.data_ptr(), (1, width, 1, size // width), (size, 1, size, width)


def _as_kernel(matrix: Tensor) -> View:
    return matrix.data_ptr(), (*matrix.shape, 1, 1), (*matrix.stride(), 0, 0)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    extension.kernels.fused_convolution(
        *(_as_row_of_pixels(x), _as_kernel(weight), optional_vector(bias), 1, 0, NO_ACTIVATION),
        *(_as_row_of_pixels(out), torch.get_num_threads()),
    )
    return out


def _multiply_backward(
    grad: Tensor, x: Tensor, weight: Tensor, of_x: bool, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad = grad.contiguous()
    grads: Any = (
        x.new_empty(x.shape) if of_x else None,
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[0]) if of_bias else None,
    )
    views = _as_row_of_pixels(grads[0]), _as_kernel(grads[1]), optional_vector(grads[2])
    _run_backward(_as_row_of_pixels(grad), _as_row_of_pixels(x), _as_kernel(weight), 1, 0, *views)
    return grads


_convolve_op = as_op("trained_conv2d", _convolve)
_convolve_backward_op = as_op("trained_conv2d_backward", _convolve_backward)
_multiply_op = as_op("trained_linear", _multiply)
_multiply_backward_op = as_op("trained_linear_backward", _multiply_backward)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
    ) -> Tensor:
        x = channels_last(x)
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return _convolve_op(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        of_x, _, of_bias, _, _ = ctx.needs_input_grad
        grads = _convolve_backward_op(grad, *ctx.saved_tensors, *ctx.geometry, of_x, of_bias)
        return *grads, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return _multiply_op(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        of_x, _, of_bias = ctx.needs_input_grad
        return _multiply_backward_op(grad, *ctx.saved_tensors, of_x, of_bias)
