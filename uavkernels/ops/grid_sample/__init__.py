"""Resampling of a map at learned offsets."""

from typing import Any

from torch import Tensor

from uavkernels.ops import checks, dispatch
from uavkernels.ops.buffers import empty_map
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.gradient_layout import guard_map
from uavkernels.ops.grid_sample import gpu, native, reference
from uavkernels.ops.registration import register


def deformable_grid_sample(
    x: Tensor, offsets: Tensor, gate: Tensor | None = None, *, add_to: Tensor | None = None
) -> Tensor:
    """Resample a map at shifted pixels: `gate * sample(x, pixel + offset) + add_to`.

    Sampling is bilinear. A sample outside the map, or at a NaN or infinite position, is zero.

    Args:
        x: The map, of shape (B, C, H, W).
        offsets: The shifts, of shape (B, 2G, H, W). They are (dx, dy) in pixels, for each of G
            equal groups of channels.
        gate: A factor for each pixel, of shape (B, 1, H, W). By default it is 1.
        add_to: A map to add, of shape (B, C, H, W). It is not modified.

    Returns:
        A map of shape (B, C, H, W).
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

    backend = dispatch.select(x, gpu.BACKENDS)
    if x.numel() == 0:
        return empty_result(x.shape, x, offsets, gate, add_to)
    if backend == "reference" or (x.is_cpu and height * width >= native.MOST_SAMPLED_PIXELS):
        return _formula(guard_map(x), guard_map(offsets), gate, guard_map(add_to))
    return _op(backend, x, offsets, gate, guard_map(add_to))


def _formula(*inputs: Any) -> Tensor:
    return run_reference(reference.deformable_grid_sample, *inputs)


def _fake_forward(x: Tensor, *_: Any) -> Tensor:
    return empty_map(x)


def _fake_backward(grad: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    return [empty_map(like) for like in inputs if like is not None]


def _save(ctx: Any, output: Tensor, *inputs: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.has_addend = inputs[3] is not None


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    # The addend plays no part in the other gradients, and there may be no gate.
    grads = (*backward(grad, *ctx.saved_tensors, None), None)[:3]
    return *grads, grad if ctx.has_addend else None


_op = register(
    "deformable_grid_sample",
    native=native,
    gpu=gpu,
    formula=_formula,
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
)
