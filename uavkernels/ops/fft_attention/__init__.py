"""Attention that weights each channel's frequencies."""

from typing import Any

from torch import Tensor

from uavkernels.ops import checks, dispatch
from uavkernels.ops.buffers import empty_map
from uavkernels.ops.fft_attention import by_matrices, gpu, native, reference
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.gradient_layout import guard_map
from uavkernels.ops.registration import register


def fft_channel_attention(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, *, value: Tensor | None = None
) -> Tensor:
    """Filter each channel's frequencies: `alpha * abs(ifft2(weight * fft2(value))) + beta * x`.

    Args:
        x: The map, of shape (B, C, H, W), with any height and width.
        weight: The real factor of each frequency, which broadcasts to (B, C, H, W). With one
            number for each channel, as (C, 1, 1) or (B, C, 1, 1), the kernels need no FFT.
        alpha: The scale of the filtered map, of shape (C,).
        beta: The scale of `x`, of shape (C,).
        value: The map to filter, of shape (B, C, H, W). By default it is `x`.

    Returns:
        A map of shape (B, C, H, W).
    """
    checks.check_tensor("x", x, ("B", "C", "H", "W"))
    checks.check_companion("weight", weight, None, "x", x)
    if weight.dim() > 4 or any(
        size != 1 and size != wanted
        for size, wanted in zip(weight.shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"weight {tuple(weight.shape)} does not broadcast to x {tuple(x.shape)}; "
            "one number per channel has shape (C, 1, 1)"
        )
    checks.check_companion("alpha", alpha, (x.shape[1],), "x", x)
    checks.check_companion("beta", beta, (x.shape[1],), "x", x)
    if value is not None:
        checks.check_companion("value", value, x.shape, "x", x)

    backend = dispatch.select(x, gpu.BACKENDS)
    if x.numel() == 0:
        return empty_result(x.shape, x, weight, alpha, beta, value)
    weight = weight[(None,) * (4 - weight.dim())]
    if backend == "reference":
        return _formula(guard_map(x), guard_map(weight), alpha, beta, guard_map(value))
    return _op(backend, x, weight, alpha, beta, value)


def _formula(*inputs: Any) -> Tensor:
    form = by_matrices if checks.is_exporting_onnx() else reference
    return run_reference(form.fft_channel_attention, *inputs)


def _fake_forward(x: Tensor, *_: Any) -> Tensor:
    return empty_map(x)


def _fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> list[Tensor]:
    maps = [empty_map(like) for like in (x, weight, value) if like is not None]
    return [*maps[:2], alpha.new_empty(alpha.shape), beta.new_empty(beta.shape), *maps[2:]]


def _save(ctx: Any, output: Tensor, *inputs: Any) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = backward(grad, *ctx.saved_tensors)
    return (*grads, None)[:5]  # There may be no value.


_op = register(
    "fft_channel_attention",
    native=native,
    gpu=gpu,
    formula=_formula,
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
)
