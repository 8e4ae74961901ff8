"""BatchNorm in training on a GPU, with the activation, scale and shift that follow it.

It reads the map twice and writes it once, where PyTorch's separate layers take five passes or
more. Its calls cost the host more than theirs, so it serves only passes that a graph replays.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import dispatch
from uavkernels.ops.buffers import empty_map
from uavkernels.ops.convolution.activations import ACTIVATIONS, NAMES
from uavkernels.ops.formula import run_reference
from uavkernels.ops.gpu_batch_norm import gpu
from uavkernels.ops.registration import register
from uavkernels.ops.torch_internals import lerp_each


class _Switch(threading.local):
    is_on = False


_switch = _Switch()


@contextmanager
def enabled() -> Iterator[None]:
    """Let this thread's layers use the kernels, for the length of a `with` block."""
    before, _switch.is_on = _switch.is_on, True
    try:
        yield
    finally:
        _switch.is_on = before


def is_suited(x: Tensor) -> bool:
    """Return whether the kernels are enabled and installed, and the map is channels-last."""
    if not (_switch.is_on and x.stride(1) == 1):
        return False
    return dispatch.select(x, gpu.BACKENDS) not in ("cpu", "reference")


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor],
    momentum: float,
    eps: float,
    activation: str | None = None,
    affine: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    """Do as `uavkernels.ops.training.batch_norm` does. The result has the type of `x`."""
    backend = dispatch.select(x, gpu.BACKENDS)
    out, moments = _op(backend, x, weight, bias, *affine, eps, NAMES.index(activation))
    lerp_each(list(running), list(moments), momentum)
    return out


def _plain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    activation: int,
) -> Tensor:
    out = ACTIVATIONS[NAMES[activation]](F.batch_norm(x, None, None, weight, bias, True, 0, eps))
    return out if scale is None or shift is None else out * scale + shift


def _formula(*inputs: Any) -> Tensor:
    return run_reference(_plain, *inputs)


def _fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_map(x), x.new_empty(2, x.shape[1], dtype=torch.float32)


def _fake_backward(grad: Tensor, x: Tensor, *others: Any) -> list[Tensor]:
    return [empty_map(x), *(torch.empty_like(own) for own in others[:4] if own is not None)]


def _save(ctx: Any, output: tuple[Tensor, Tensor], *inputs: Any) -> None:
    *tensors, ctx.eps, ctx.activation = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Zeros for the moments would cost a launch.


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, moments = ctx.saved_tensors
    grads = backward(grad, *tensors, ctx.eps, ctx.activation, moments)
    return (*grads, *[None] * 4)[:7]  # There may be no scale and shift.


_op = register(
    "batch_norm_in_training",
    native=None,
    gpu=gpu,
    formula=_formula,
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
)
