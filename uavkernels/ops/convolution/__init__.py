"""A dense convolution with its bias and activation, for inference on a CPU."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import checks, dispatch, extension
from uavkernels.ops.buffers import channels_last, vector_view, view
from uavkernels.ops.torch_internals import any_requires_grad, is_transformed

# In the order of csrc/cpu/kernels.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
}
LEAST_PRODUCTS = 10**7  # Below that, a linear map gains less than the call costs.
# Outside these limits, PyTorch is as fast or faster.
LEAST_OUTPUTS = 16  # Fewer leave our vectors part empty.
LEAST_PIXELS = 32  # In the batch. Fewer do not repay the packing of the weights.
LEAST_AREA = 100  # Of one result under a kernel of several taps. A smaller one is mostly border.
MOST_TAPS = 9


def fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    activation: str | None = None,
) -> Tensor:
    """Apply a dense convolution, its bias and an activation in one pass.

    Our kernel runs in eager float32 on a CPU when no gradient is needed, and gives a
    channels-last map. Every other call runs PyTorch's `conv2d` and activation. So do the shapes on
    which that is as fast, unless the "cpu" back end is asked for: kernels over 3x3, fewer than 16
    outputs, tiny maps, and a 1x1 kernel that narrows a map which is not channels-last.

    Args:
        x: The map, of shape (B, C, H, W).
        weight: The kernel, of shape (O, C, kh, kw).
        bias: The bias, of shape (O,).
        stride: The stride along both axes.
        padding: The number of zeros to add on every side.
        activation: "relu", "silu", or None for no activation.

    Returns:
        `activation(F.conv2d(x, weight, bias, stride, padding))`, of shape (B, O, H', W').
    """
    checks.check_tensor("x", x, ("B", "C", "H", "W"))
    checks.check_companion("weight", weight, ("out", x.shape[1], "kh", "kw"), "x", x)
    if bias is not None:
        checks.check_companion("bias", bias, (weight.shape[0],), "x", x)
    checks.check_count("stride", stride)
    checks.check_count("padding", padding, least=0)
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation must be None, "relu" or "silu", not {activation!r}')
    if _suits_the_kernel(x, weight, bias, stride, padding):
        return _op(x, weight, bias, stride, padding, list(ACTIVATIONS).index(activation))
    return ACTIVATIONS[activation](F.conv2d(x, weight, bias, stride, padding))


def linear_by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, on our kernel if it suits, as BLAS is half as fast on AMD's CPUs."""
    if x.is_cpu and not torch.compiler.is_compiling() and x.numel() * len(weight) >= LEAST_PRODUCTS:
        pixels, kernel = x.reshape(1, 1, -1, x.shape[-1]).movedim(3, 1), weight[..., None, None]
        if x.shape[-1] == weight.shape[1] and _suits_the_kernel(pixels, kernel, bias, 1, 0):
            return _op(pixels, kernel, bias, 1, 0, 0).movedim(1, 3).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def _suits_the_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    size = _result_size(x, weight, stride, padding)
    if not _is_faster(x, weight, size[0] * size[1]) and dispatch.requested() is None:
        return False
    tracked = torch.is_grad_enabled() and any_requires_grad(x, weight, bias)
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not (tracked or is_transformed() or checks.autocast_enabled("cpu"))
        and min(x.numel(), weight.numel(), *size) > 0
        and dispatch.select(x, ()) == "cpu"
    )


def _is_faster(x: Tensor, weight: Tensor, area: int) -> bool:
    """Return whether our kernel beats PyTorch's, where each result has `area` pixels."""
    outputs, inputs, rows, columns = weight.shape
    if outputs < LEAST_OUTPUTS:
        return False
    if rows * columns > 1:
        return rows * columns <= MOST_TAPS and area >= LEAST_AREA
    # PyTorch multiplies a contiguous map as it lies, and we first copy it to channels-last.
    return x.shape[0] * area >= LEAST_PIXELS and (x.stride(1) == 1 or outputs >= inputs)


def _result_size(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[int, int]:
    (_, _, height, width), (_, _, rows, columns) = x.shape, weight.shape
    return (height + 2 * padding - rows) // stride + 1, (
        width + 2 * padding - columns
    ) // stride + 1


def _empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, activation: int
) -> Tensor:
    size = _result_size(x, weight, stride, padding)
    return x.new_empty(x.shape[0], *size, weight.shape[0]).permute(0, 3, 1, 2)


def _kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, activation: int
) -> Tensor:
    x, out = channels_last(x), _empty_result(x, weight, bias, stride, padding, activation)
    extension.kernels.fused_convolution(
        *(view(x), view(weight), None if bias is None else vector_view(bias)),
        *(stride, padding, activation, view(out), torch.get_num_threads()),
    )
    return out


# Registered, so that profilers and dispatch modes see it.
_library = torch.library.Library("uavkernels", "FRAGMENT")
_library.define(torch.library.infer_schema(_kernel, mutates_args=(), op_name="fused_conv2d"))
_library.impl("fused_conv2d", _kernel, "CPU")
torch.library.register_fake("uavkernels::fused_conv2d", _empty_result, lib=_library)
_op = torch.ops.uavkernels.fused_conv2d.default
