"""The `MSDeformAttnFunction` of Deformable DETR and mmcv, on our op."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import checks
from uavkernels.ops.buffers import as_type
from uavkernels.ops.deformable_attention import sample_by_level
from uavkernels.ops.deformable_attention.levels import checked_levels
from uavkernels.ops.formula import run_reference


class MSDeformAttnFunction:
    """Stands in for the compiled extension of Deformable DETR and mmcv, on any device."""

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor | Sequence[Sequence[int]],
        value_level_start_index: Tensor | Sequence[int],
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int | Tensor = 64,
    ) -> Tensor:
        """Add up weighted bilinear samples of a feature pyramid, for each query and head.

        Args:
            value: The levels' pixels, of shape (B, S, heads, D), each level row by row.
            value_spatial_shapes: The (H, W) of each of the L levels, as integers (L, 2).
            value_level_start_index: Each level's first token in `value`, as integers (L,).
            sampling_locations: Where to sample, of shape (B, Q, heads, L, P, 2). Each is (x, y),
                from (0, 0) at the map's top left corner to (1, 1) at its bottom right corner.
            attention_weights: The weight of each sample, of shape (B, Q, heads, L, P).
            im2col_step: It has no effect, and need not divide B.

        Returns:
            The sums, of shape (B, Q, heads * D), in the type of `value`.
        """
        shapes = checks.as_list("value_spatial_shapes", _as_numbers(value_spatial_shapes))
        checked_levels(shapes, [0] * len(shapes))
        starts = checks.as_list(
            "value_level_start_index", _as_numbers(value_level_start_index), len(shapes)
        )
        checks.check_tensor("value", value, ("B", "S", "heads", "D"))
        wanted = value.shape[0], "Q", value.shape[2], len(shapes), "P", 2
        checks.check_tensor("sampling_locations", sampling_locations, wanted)
        checks.check_tensor("attention_weights", attention_weights, sampling_locations.shape[:5])

        value = _levels_in_order(value, [height * width for height, width in shapes], starts)
        locations, weights = _beside(sampling_locations, value), _beside(attention_weights, value)
        # A trace is to hold standard operators only, so that it runs without this package.
        if torch.jit.is_tracing():
            return run_reference(_formula, value, locations, weights, shapes)
        return sample_by_level(value, shapes, locations, weights)


def _as_numbers(table: Any) -> Any:
    return table.tolist() if isinstance(table, Tensor) else table


def _beside(tensor: Tensor, value: Tensor) -> Tensor:
    """Convert to the value's type, as mmcv does, but never round a tensor to half precision."""
    if tensor.dtype == value.dtype:
        return tensor
    return as_type(tensor, torch.promote_types(value.dtype, torch.float32))


def _levels_in_order(value: Tensor, areas: list[int], starts: list[int]) -> Tensor:
    """Return the value with its levels one after another, which they nearly always are."""
    tokens = value.shape[1]
    if [*starts, tokens] == [0, *itertools.accumulate(areas)]:
        return value
    levels = []
    for i, (start, area) in enumerate(zip(starts, areas, strict=True)):
        checks.check_count(f"value_level_start_index[{i}]", start, least=0)
        if start + area > tokens:
            raise ValueError(
                f"level {i} has {area} pixels from token {start} on, but value has {tokens} tokens"
            )
        levels.append(value[:, start : start + area])
    return torch.cat(levels, dim=1)


def _formula(value: Tensor, locations: Tensor, weights: Tensor, shapes: list[Any]) -> Tensor:
    """Sample by torch's `grid_sample`. The op's reference is slower, as it pads every level."""
    batch, queries, heads = weights.shape[:3]
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=2)
    # The extension counts a NaN or infinite location as outside, and -5 is outside any map.
    grids = (2 * locations - 1).nan_to_num(-5.0, -5.0, -5.0).transpose(1, 2).flatten(0, 1)
    factors = weights.transpose(1, 2).flatten(0, 1)[:, None]
    sums = []
    for level, grid, factor, (height, width) in zip(
        maps, grids.unbind(2), factors.unbind(3), shapes, strict=True
    ):
        level = level.reshape(batch * heads, -1, height, width)
        sums.append((F.grid_sample(level, grid, align_corners=False) * factor).sum(-1))
    return sum(sums[1:], sums[0]).reshape(batch, -1, queries).transpose(1, 2).contiguous()
