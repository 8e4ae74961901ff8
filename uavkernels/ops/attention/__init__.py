"""Unmasked attention with heads of any width: the core of `sliced_attention`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import checks, dispatch, extension
from uavkernels.ops.attention import gpu, native, outputs, reference
from uavkernels.ops.buffers import as_type
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.gradient_layout import guard_tokens
from uavkernels.ops.registration import register
from uavkernels.ops.torch_internals import any_requires_grad

_LAYOUT = (
    "multi_head_attention takes (B, tokens, heads, width), so tensors in the layout of torch's "
    "scaled_dot_product_attention, (B, heads, tokens, width), need .transpose(1, 2)"
)
_MOST_LIKELY_HEADS = 64
_WIDE_HEAD = 192


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None
) -> Tensor:
    """Compute `softmax(scale * query @ key.T) @ value` for each head, with no mask.

    Tokens come before heads, unlike in torch's `scaled_dot_product_attention`. Give tensors in
    torch's layout, (B, heads, N, D), as `tensor.transpose(1, 2)`, which copies nothing.

    The kernels never store the matrix of scores, and take heads of any width.

    Args:
        query: The queries, of shape (B, N, heads, D).
        key: The keys, of shape (B, M, heads, D).
        value: The values, of shape (B, M, heads, V).
        scale: The factor of the scores. By default it is 1 / sqrt(D).

    Returns:
        The result, of shape (B, N, heads, V).
    """
    _check_tensors(query, key, value)
    if query.shape[3] == 0:
        raise ValueError("query must have heads at least 1 wide")
    if scale is not None and not isinstance(scale, (int, float)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    return attend(guard_tokens(query), guard_tokens(key), guard_tokens(value), scale)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    try:
        checks.check_tensor("query", query, ("B", "N", "heads", "D"))
        batch, tokens, heads, width = query.shape
        checks.check_companion("key", key, (batch, "M", heads, width), "query", query)
        checks.check_companion("value", value, (batch, key.shape[1], heads, "V"), "query", query)
    except checks.ShapeError as error:
        raise checks.ShapeError(f"{error}; {_LAYOUT}") from None
    # Self-attention in torch's layout is a valid call too, and only its sizes give it away.
    if not torch.compiler.is_compiling() and heads > max(tokens, _MOST_LIKELY_HEADS):
        warnings.warn(f"query has {heads} heads and {tokens} tokens; {_LAYOUT}", stacklevel=3)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Run `multi_head_attention` on tensors that need no checks, such as our own projections."""
    scale = query.shape[3] ** -0.5 if scale is None else scale
    backend = dispatch.select(query, gpu.BACKENDS)
    if query.numel() == 0 or value.numel() == 0:
        return empty_result((*query.shape[:3], value.shape[3]), query, key, value)
    if backend == "reference" or (backend == "cpu" and _is_formula_faster(query, key, value)):
        return _formula(query, key, value, scale)
    # The op takes one type, and only the GPU's kernels compute in half precision.
    is_uniform = backend != "cpu" and query.dtype == key.dtype == value.dtype
    inputs = (as_type(t, t.dtype if is_uniform else torch.float32) for t in (query, key, value))
    return as_type(_op(backend, *inputs, scale)[0], query.dtype)


def _is_formula_faster(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether a CPU should keep the scores, rather than redo them in the backward pass.

    Wide heads are all matrix products, in which our kernels beat BLAS only with AVX-512. With so
    few keys, the scores take about as much memory as the inputs.
    """
    width = query.shape[3]
    if torch.compiler.is_compiling() or width < _WIDE_HEAD or key.shape[1] > 4 * width:
        return False
    is_tracked = torch.is_grad_enabled() and any_requires_grad(query, key, value)
    return is_tracked and extension.kernels.name != "avx512" and dispatch.requested() is None


def _formula(*inputs: Any) -> Tensor:
    return run_reference(reference.multi_head_attention, *inputs)


def _save(ctx: Any, output: tuple[Tensor, Tensor], *inputs: Any) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *inputs, out, softmax = ctx.saved_tensors
    return *backward(grad, *inputs, ctx.scale, out, softmax), None


_op = register(
    "multi_head_attention",
    native=native,
    gpu=gpu,
    formula=_formula,
    fakes=(outputs.empty_outputs, outputs.empty_gradients),
    save=_save,
    differentiate=_differentiate,
)
