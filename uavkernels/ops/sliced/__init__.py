"""Layers of a supernet, which use the leading slice of their full-size weights.

BLAS reads such a slice in place, and autograd gives each weight a full-size gradient that is zero
outside it. So every back end shares this code, and differs only in the attention core.
"""

import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import checks
from uavkernels.ops.attention import attend
from uavkernels.ops.buffers import as_type
from uavkernels.ops.formula import run_reference
from uavkernels.ops.gradient_layout import guard_tokens


def sliced_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out_features: int | None = None
) -> Tensor:
    """Apply a linear map that uses only the leading rows and columns of a larger weight.

    Args:
        x: The input, of shape (..., e).
        weight: The full-size weight, of shape (O, E), where E is at least e.
        bias: The full-size bias, of shape (O,).
        out_features: How many of the O rows to use. By default it uses all.

    Returns:
        `F.linear(x, weight[:out_features, :e], bias[:out_features])`, of shape
        (..., out_features).
    """
    width = _checked_width(x)
    checks.check_companion("weight", weight, ("out", "in"), "x", x)
    if bias is not None:
        checks.check_companion("bias", bias, (weight.shape[0],), "x", x)
    out_features = weight.shape[0] if out_features is None else out_features
    checks.check_count("out_features", out_features)
    _check_fits("weight", weight.shape[1], "x's width", width)
    _check_fits("weight", weight.shape[0], "out_features", out_features)
    return _linear(checks.autocast(_guarded(x)), weight, bias, out_features)


def sliced_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Apply LayerNorm over the last dimension, with the leading part of a larger weight and bias.

    Args:
        x: The input, of shape (..., e).
        weight: The full-size scale, of shape (E,), where E is at least e.
        bias: The full-size shift, of shape (E,).
        eps: A small number that is added to the variance.

    Returns:
        The normalised input, of shape (..., e).
    """
    width = _checked_width(x)
    checks.check_companion("weight", weight, ("E",), "x", x)
    checks.check_companion("bias", bias, weight.shape, "x", x)
    _check_fits("weight", weight.shape[0], "x's width", width)
    weight, bias = _leading(weight, width), _leading(bias, width)
    if x.is_cuda and x.dtype == weight.dtype == bias.dtype and not checks.autocast_enabled("cuda"):
        return F.layer_norm(x, (width,), weight, bias, eps)  # It computes in float32 by itself.
    return run_reference(F.layer_norm, _guarded(x), (width,), weight, bias, eps)


def sliced_attention(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    num_heads: int,
    *,
    position: Tensor | None = None,
) -> Tensor:
    """Apply multi-head self-attention that uses only the leading part of each larger weight.

    Args:
        x: The tokens, of shape (B, N, e).
        qkv_weight: The query, key and value projections, of shape (3, E, E), where E is at least e.
        qkv_bias: Their biases, of shape (3, E).
        out_weight: The output projection, of shape (E, E).
        out_bias: Its bias, of shape (E,).
        num_heads: The number of heads. It must divide e.
        position: A position table, of shape (N, E). Its first e / num_heads columns are added to
            every head's queries and keys.

    Returns:
        The new tokens, of shape (B, N, e).
    """
    checks.check_tensor("x", x, ("B", "N", "e"))
    width = _checked_width(x)
    checks.check_companion("qkv_weight", qkv_weight, (3, "E", "E"), "x", x)
    full = qkv_weight.shape[2]
    checks.check_tensor("qkv_weight", qkv_weight, (3, full, full))
    checks.check_companion("qkv_bias", qkv_bias, (3, full), "x", x)
    checks.check_companion("out_weight", out_weight, (full, full), "x", x)
    checks.check_companion("out_bias", out_bias, (full,), "x", x)
    if position is not None:
        checks.check_companion("position", position, (x.shape[1], full), "x", x)
    _check_fits("qkv_weight", full, "x's width", width)
    checks.check_count("num_heads", num_heads)
    if width % num_heads:
        raise ValueError(f"num_heads ({num_heads}) must divide x's width ({width})")

    x = checks.autocast(guard_tokens(x))
    query, key, value = (
        _linear(x, weight, bias, width).unflatten(2, (num_heads, width // num_heads))
        for weight, bias in zip(qkv_weight.unbind(), qkv_bias.unbind(), strict=True)
    )
    if position is not None:
        shift = as_type(position[:, None, : width // num_heads], x.dtype)
        query, key = query + shift, key + shift
    return _linear(attend(query, key, value).flatten(2), out_weight, out_bias, width)


def _guarded(x: Tensor) -> Tensor:
    """Guard the gradient of x if it is one sequence: (1, N, e), (N, 1, e) or (N, e)."""
    if x.dim() == 2 or (x.dim() == 3 and x.shape[1] == 1):
        return guard_tokens(x, axis=0)
    return guard_tokens(x) if x.dim() == 3 else x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    weight = as_type(_leading(weight, outputs, x.shape[-1]), x.dtype)
    return F.linear(x, weight, None if bias is None else as_type(_leading(bias, outputs), x.dtype))


def _leading(weight: Tensor, *sides: int) -> Tensor:
    """Return the leading part. Even a slice of the whole would cost a copy of its gradient."""
    return weight if weight.shape == sides else weight[tuple(map(slice, sides))]


def _checked_width(x: Tensor) -> int:
    checks.check_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be at least 1 wide in its last dimension, not {tuple(x.shape)}")
    return x.shape[-1]


def _check_fits(name: str, available: int, what: str, wanted: int) -> None:
    if wanted > available:
        raise ValueError(f"{name} has room for {available}, but {what} is {wanted}")
