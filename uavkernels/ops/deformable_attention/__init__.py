"""Attention that samples a few points from each level of a feature pyramid."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uavkernels.ops import checks, dispatch
from uavkernels.ops.deformable_attention import gpu, native, reference
from uavkernels.ops.deformable_attention.levels import checked_levels, triples
from uavkernels.ops.formula import empty_result, run_reference
from uavkernels.ops.gradient_layout import guard_tokens
from uavkernels.ops.grid_sample.native import MOST_SAMPLED_PIXELS
from uavkernels.ops.registration import register


def multi_scale_deformable_attention(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
) -> Tensor:
    """Add up weighted bilinear samples of a feature pyramid, for each query and head.

    A sample outside its map, or at a NaN or infinite position, is zero.

    Args:
        value: The levels' pixels, of shape (B, S, heads, D), level by level and row by row.
        shapes: The (H, W) of each level. Their areas add up to S.
        locations: Where to sample, of shape (B, Q, heads, P, 2). Each is (x, y), from (0, 0) at
            the map's top left corner to (1, 1) at its bottom right corner.
        weights: The weight of each sample, of shape (B, Q, heads, P).
        points: How many of the P samples each level gets, such as [3, 6, 3].

    Returns:
        The sums, of shape (B, Q, heads * D).
    """
    checks.check_tensor("value", value, ("B", "S", "heads", "D"))
    batch, tokens, heads, channels = value.shape
    levels = checked_levels(shapes, points)
    pixels = sum(height * width for height, width, _ in levels)
    if pixels != tokens:
        raise ValueError(f"shapes hold {pixels} pixels, but value has {tokens} tokens")
    checks.check_companion("locations", locations, (batch, "Q", heads, "P", 2), "value", value)
    if sum(points) != locations.shape[3]:
        raise ValueError(f"points add up to {sum(points)}, but locations has {locations.shape[3]}")
    checks.check_companion("weights", weights, locations.shape[:4], "value", value)

    backend = dispatch.select(value, gpu.BACKENDS)
    if value.numel() == 0 or weights.numel() == 0:
        return empty_result((batch, weights.shape[1], heads * channels), value, locations, weights)
    flat_levels = [number for level in levels for number in level]
    inputs = guard_tokens(value), guard_tokens(locations), guard_tokens(weights), flat_levels
    if backend == "reference" or (value.is_cpu and tokens >= MOST_SAMPLED_PIXELS):
        return _formula(*inputs)
    return _op(backend, *inputs)


def sample_by_level(
    value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor
) -> Tensor:
    """Run the op on Deformable DETR's locations, of shape (B, Q, heads, levels, points, 2)."""
    levels, points = locations.shape[3:5]
    return multi_scale_deformable_attention(
        value, shapes, locations.flatten(3, 4), weights.flatten(3), [points] * levels
    )


def _formula(value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]) -> Tensor:
    formula = reference.multi_scale_deformable_attention
    return run_reference(formula, value, locations, weights, triples(levels))


def _fake_forward(value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]) -> Tensor:
    return value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])


def _fake_backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (value, locations, weights)]


def _save(ctx: Any, output: Tensor, *inputs: Any) -> None:
    *tensors, ctx.levels = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *backward(grad, *ctx.saved_tensors, ctx.levels), None


_op = register(
    "multi_scale_deformable_attention",
    native=native,
    gpu=gpu,
    formula=_formula,
    fakes=(_fake_forward, _fake_backward),
    save=_save,
    differentiate=_differentiate,
)
