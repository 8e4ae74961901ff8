"""Resampling of a map at learned offsets."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import checks, dispatch
from uavkernels.ops.buffers import empty_map
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.grid_sample import native, reference
from uavkernels.ops.registration import register


def deformable_grid_sample(
    x: Tensor, offsets: Tensor, gate: Tensor | None = None, *, add_to: Tensor | None = None
) -> Tensor:
    """gate * (x sampled bilinearly at each pixel plus its offset) + add_to.

    A sample outside the map, or at a NaN or infinite position, is zero.

    Args:
        x: (B, C, H, W).
        offsets: (B, 2G, H, W): (dx, dy) in pixels for each of G equal groups of channels.
        gate: (B, 1, H, W).
        add_to: of x's shape. It is not modified.
    """
    checks.check_tensor("x", x, ("B", "C", "H", "W"))
    batch, channels, height, width = x.shape
    checks.check_companion("offsets", offsets, (batch, "2G", height, width), "x", x)
    groups = offsets.shape[1] // 2
    if groups == 0 or offsets.shape[1] % 2 != 0 or channels % groups != 0:
        raise ValueError(
            f"offsets must have 2G channels, where G divides x's {channels} channels, "
            f"but has {offsets.shape[1]}"
        )
    if gate is not None:
        checks.check_companion("gate", gate, (batch, 1, height, width), "x", x)
    if add_to is not None:
        checks.check_companion("add_to", add_to, x.shape, "x", x)

    backend = dispatch.select(x.device.type, x.dtype)
    if x.numel() == 0:
        return empty_result(x.shape, x, offsets, gate, add_to)
    if backend == "reference":
        return run_reference(reference.deformable_grid_sample, x, offsets, gate, add_to)
    return _op(x, offsets, gate, add_to)


def _fake_forward(x: Tensor, *_: Any) -> Tensor:
    return empty_map(x)


def _fake_backward(grad: Tensor, x: Tensor, offsets: Tensor, gate: Tensor | None) -> list[Tensor]:
    shapes = [offsets.shape] if gate is None else [offsets.shape, gate.shape]
    return [empty_map(x), *(x.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _save(ctx: Any, output: Tensor, *inputs: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.has_addend = inputs[3] is not None


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = (*backward(grad, *ctx.saved_tensors), None)[:3]  # There may be no gate.
    return *grads, grad if ctx.has_addend else None


_op = register(
    "deformable_grid_sample",
    kernels=(native.forward, native.backward),
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
)
