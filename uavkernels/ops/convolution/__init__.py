"""A dense convolution with its bias and activation, for inference."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import checks, dispatch, extension
from uavkernels.ops.buffers import channels_last, vector_view, view
from uavkernels.ops.convolution import gpu
from uavkernels.ops.convolution.activations import ACTIVATIONS, NAMES
from uavkernels.ops.convolution.outputs import empty_result, result_size
from uavkernels.ops.gpu import timing
from uavkernels.ops.gpu.availability import ANY_GPU
from uavkernels.ops.gpu.precision import convolutions_allow_tf32
from uavkernels.ops.registration import register_untracked
from uavkernels.ops.torch_internals import any_requires_grad, is_transformed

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

    Our kernels take eager calls that need no gradient, in float32 on a CPU and in any of the
    three types on a GPU with Triton. They give a channels-last map. Every other call runs
    PyTorch's `conv2d` and activation. So do the shapes on which that is as fast, unless one of our
    back ends is asked for. On a CPU those are kernels over 3x3, fewer than 16 outputs, tiny maps,
    and a 1x1 kernel that narrows a map which is not channels-last. On a GPU, the first
    channels-last call of each kind times both.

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
        return _op(x, weight, bias, stride, padding, NAMES.index(activation))
    if backend := _gpu_backend(x, weight, bias, stride, padding):
        return _on_gpu(backend, x, weight, bias, stride, padding, NAMES.index(activation))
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
    if not (x.is_cpu and x.dtype == torch.float32):
        return False
    if not _is_plain_call(x, weight, bias, stride, padding):
        return False
    height, width = result_size(x, weight, stride, padding)
    is_wanted = _is_faster(x, weight, height * width) or dispatch.requested() is not None
    return is_wanted and dispatch.select(x, ()) == "cpu"


def _is_plain_call(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> bool:
    """Return whether a call is eager, untracked, outside autocast and not empty."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    tracked = torch.is_grad_enabled() and any_requires_grad(x, weight, bias)
    return (
        not (tracked or checks.autocast_enabled(x.device.type))
        and min(x.numel(), weight.numel(), *result_size(x, weight, stride, padding)) > 0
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


def _gpu_backend(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> str | None:
    """Return the GPU back end for a call, or None to leave it to the CPU's kernel or PyTorch."""
    if torch.compiler.is_compiling() or not (x.is_cuda or dispatch.requested() == "triton"):
        return None
    is_faster = x.stride(1) == 1 or dispatch.requested() is not None
    has_one_type = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    if not (is_faster and has_one_type and _is_plain_call(x, weight, bias, stride, padding)):
        return None
    backend = dispatch.select(x, gpu.BACKENDS)
    return None if backend in ("cpu", "reference") else backend


def _on_gpu(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None, *numbers: int) -> Tensor:
    """Run our kernel or cuDNN's. Which is faster depends on the GPU as much as on the shape."""
    allows_tf32 = x.dtype == torch.float32 and convolutions_allow_tf32()
    inputs: tuple[Any, ...] = x, weight, bias, *numbers, allows_tf32
    ours, theirs = partial(_gpu_op, backend, *inputs), partial(_formula, *inputs)
    if backend != ANY_GPU or timing.is_faster(x, (weight.shape, inputs[3:]), ours, theirs):
        return ours()
    return theirs()


def _formula(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: int,
    allows_tf32: bool,
) -> Tensor:
    return ACTIVATIONS[NAMES[activation]](F.conv2d(x, weight, bias, stride, padding))


def _kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, activation: int
) -> Tensor:
    x, out = channels_last(x), empty_result(x, weight, bias, stride, padding, activation)
    extension.kernels.fused_convolution(
        *(view(x), view(weight), None if bias is None else vector_view(bias)),
        *(stride, padding, activation, view(out), torch.get_num_threads()),
    )
    return out


# Registered, so that profilers and dispatch modes see it.
_library = torch.library.Library("uavkernels", "FRAGMENT")
_library.define(torch.library.infer_schema(_kernel, mutates_args=(), op_name="fused_conv2d"))
_library.impl("fused_conv2d", _kernel, "CPU")
torch.library.register_fake("uavkernels::fused_conv2d", empty_result, lib=_library)
_op = torch.ops.uavkernels.fused_conv2d.default
_gpu_op = register_untracked("fused_conv2d_on_gpu", gpu=gpu, formula=_formula, fake=empty_result)
