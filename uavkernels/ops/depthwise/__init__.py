"""Parallel depthwise convolutions, summed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uavkernels.ops import checks, dispatch
from uavkernels.ops.buffers import empty_map
from uavkernels.ops.depthwise import gpu, native, reference
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.gradient_layout import guard_map
from uavkernels.ops.registration import register


def multi_kernel_depthwise_conv2d(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    dilations: Sequence[int] | None = None,
    identity: bool = False,
    direct_sums: bool = False,
) -> Tensor:
    """Add up parallel depthwise convolutions of one map, each with stride 1 and "same" padding.

    Args:
        x: The map, of shape (B, C, H, W).
        weights: One kernel for each branch, of shape (C, 1, kh, kw) with odd sides.
        biases: For each branch, a bias of shape (C,) or None.
        dilations: Each branch's dilation. By default all are 1.
        identity: Whether to add `x` itself to the sum.
        direct_sums: Whether to compute each output from its own window alone, as `conv2d` does.
            Exact zeros then stay zero. By default a large kernel takes a faster method, whose
            rounding error follows the largest values nearby.

    Returns:
        The sum, of shape (B, C, H, W).
    """
    checks.check_tensor("x", x, ("B", "C", "H", "W"))
    weights = _checked_weights(weights, x)
    present_biases = [] if biases is None else _checked_biases(biases, len(weights), x)
    dilations = _checked_dilations(dilations, len(weights))
    checks.check_flag("identity", identity)
    checks.check_flag("direct_sums", direct_sums)
    if not weights and not identity:
        raise ValueError("weights is empty and identity is False, so there is nothing to sum")

    x = checks.autocast(x)
    backend = dispatch.select(x, gpu.BACKENDS)
    if not weights:
        return guard_map(x).clone()
    if x.numel() == 0:
        return empty_result(x.shape, x, *weights, *present_biases)
    arguments = dilations, identity, direct_sums, weights + present_biases
    if backend == "reference":
        return _formula(guard_map(x), *arguments)
    return _op(backend, x, *arguments)


def _formula(
    x: Tensor, dilations: list[int], identity: bool, direct_sums: bool, parameters: list[Tensor]
) -> Tensor:
    weights, biases = parameters[: len(dilations)], parameters[len(dilations) :]
    formula = reference.multi_kernel_depthwise_conv2d
    return run_reference(formula, x, weights, biases, dilations, identity)


def _checked_weights(weights: Any, x: Tensor) -> list[Tensor]:
    weights = checks.as_list("weights", weights)
    for i, weight in enumerate(weights):
        checks.check_companion(f"weights[{i}]", weight, (x.shape[1], 1, "kh", "kw"), "x", x)
        if weight.shape[2] % 2 == 0 or weight.shape[3] % 2 == 0:
            raise ValueError(f"weights[{i}] must have odd sides, not {tuple(weight.shape[2:])}")
    return weights


def _checked_biases(biases: Any, count: int, x: Tensor) -> list[Tensor]:
    present = []
    for i, bias in enumerate(checks.as_list("biases", biases, count)):
        if bias is not None:
            checks.check_companion(f"biases[{i}]", bias, (x.shape[1],), "x", x)
            present.append(bias)
    return present


def _checked_dilations(dilations: Any, count: int) -> list[int]:
    if dilations is None:
        return [1] * count
    dilations = checks.as_list("dilations", dilations, count)
    for i, dilation in enumerate(dilations):
        checks.check_count(f"dilations[{i}]", dilation)
    return dilations


def _fake_forward(x: Tensor, *_: Any) -> Tensor:
    return empty_map(x)


def _fake_backward(
    grad: Tensor,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    grads = [empty_map(x) if for_input else x.new_empty(0)]
    if for_parameters:
        grads += [parameter.new_empty(parameter.shape) for parameter in parameters]
    return grads


def _save(
    ctx: Any,
    output: Tensor,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    *parameters: Tensor,
) -> None:
    ctx.save_for_backward(x, *parameters)
    ctx.options = dilations, identity, direct_sums
    ctx.needed = x.requires_grad, any(parameter.requires_grad for parameter in parameters)


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *parameters = ctx.saved_tensors
    grad_x, *others = backward(grad, x, *ctx.options, parameters, *ctx.needed)
    for_options = [None] * len(ctx.options)
    return grad_x if ctx.needed[0] else None, *for_options, *(others or [None] * len(parameters))


_op = register(
    "multi_kernel_depthwise_conv2d",
    native=native,
    gpu=gpu,
    formula=_formula,
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
    ends_in_tensor_list=True,
)
