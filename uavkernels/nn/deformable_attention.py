"""The deformable attention layer of Deformable DETR, RT-DETR and D-FINE."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.types import Device

from uavkernels import ops
from uavkernels.ops import checks
from uavkernels.ops.constants import constant
from uavkernels.ops.deformable_attention.levels import checked_levels
from uavkernels.ops.gradient_layout import guard_tokens


class MultiScaleDeformableAttention(nn.Module):
    """Lets each query read a few learned places around its reference box or point.

    The parameters have the names and shapes of those in transformers' Deformable DETR.

    Args:
        width: The number of features of each query and token.
        heads: The number of heads. It must divide `width`.
        points: How many places each head samples on each level of the pyramid.
        project: Whether linear maps project the tokens and the result. RT-DETR and Deformable
            DETR have them, and D-FINE does not.
        device: Where to put the parameters.
        dtype: The parameters' type.
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        points: Sequence[int] = (4, 4, 4),
        *,
        project: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"heads ({heads}) must divide width ({width})")
        self.heads, self.points = heads, list(points)
        linear = partial(nn.Linear, width, device=device, dtype=dtype)
        self.sampling_offsets = linear(heads * sum(points) * 2)
        self.attention_weights = linear(heads * sum(points))
        self.value_proj = linear(width) if project else nn.Identity()
        self.output_proj = linear(width) if project else nn.Identity()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start each head on a ray of its own, whose last point lies on the box's edge."""
        for layer in (self.sampling_offsets, self.attention_weights):
            layer.weight.zero_()
            layer.bias.zero_()
        for projection in (self.value_proj, self.output_proj):
            if isinstance(projection, nn.Linear):
                nn.init.xavier_uniform_(projection.weight)
                projection.bias.zero_()
        angles = torch.arange(self.heads) * (2 * math.pi / self.heads)
        rays = torch.stack([angles.cos(), angles.sin()], dim=-1)
        rays = rays / rays.abs().amax(-1, keepdim=True)
        steps = torch.cat([torch.arange(1, count + 1) for count in self.points])
        self.sampling_offsets.bias.copy_((rays[:, None] * steps[:, None]).flatten())

    def forward(
        self, queries: Tensor, boxes: Tensor, tokens: Tensor, shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Sample the pyramid for each query.

        Args:
            queries: The queries, of shape (B, Q, width).
            boxes: Each query's reference, normalised to [0, 1]. Around a box (B, Q, 4), given as
                (cx, cy, w, h), the learned offsets scale with its sides. Around a point
                (B, Q, 2), given as (x, y), they count pixels of each level. With shape
                (B, Q, levels, 4) or (B, Q, levels, 2), each level has a reference of its own.
            tokens: The levels' pixels, of shape (B, S, width), level by level and row by row.
            shapes: The (H, W) of each level.

        Returns:
            What each query read, of shape (B, Q, width).
        """
        locations, weights = self.sampling_points(queries, boxes, shapes)
        checks.check_tensor("tokens", tokens, (queries.shape[0], "S", queries.shape[2]))
        if not isinstance(self.value_proj, nn.Identity):  # Else the op guards them.
            tokens = guard_tokens(tokens)
        value = self.value_proj(tokens).unflatten(-1, (self.heads, -1))
        sampled = ops.multi_scale_deformable_attention(
            value, shapes, locations, weights, self.points
        )
        return self.output_proj(sampled)

    def sampling_points(
        self, queries: Tensor, boxes: Tensor, shapes: Sequence[Sequence[int]] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return where each query looks, and how much each place counts.

        Args:
            queries: The queries, of shape (B, Q, width).
            boxes: Their reference boxes or points, as for `forward`.
            shapes: The (H, W) of each level. Only reference points need them.

        Returns:
            The locations (B, Q, heads, P, 2) as normalised (x, y), and the weights
            (B, Q, heads, P), which add up to 1 in each head. P is the sum of `points`.
        """
        checks.check_tensor("queries", queries, ("B", "Q", self.sampling_offsets.in_features))
        self._check_references(boxes, queries)
        queries = guard_tokens(queries)
        dtype = torch.promote_types(boxes.dtype, torch.float32)
        offsets = self.sampling_offsets(queries).unflatten(-1, (self.heads, -1, 2)).to(dtype)
        weights = self.attention_weights(queries).unflatten(-1, (self.heads, -1)).to(dtype)
        references = self._for_each_point(guard_tokens(boxes).to(dtype))[:, :, None]

        if boxes.shape[-1] == 4:
            centres, sides = references.chunk(2, dim=-1)
            shares = tuple(0.5 / count for count in self.points for _ in range(count))
            unit = sides * constant(shares, dtype, boxes.device)[:, None]
        else:
            levels = checked_levels(shapes, self.points)
            pixel_sizes = tuple((1 / w, 1 / h) for h, w, count in levels for _ in range(count))
            centres, unit = references, constant(pixel_sizes, dtype, boxes.device)
        return centres + offsets * unit, weights.softmax(-1)

    def _check_references(self, boxes: Tensor, queries: Tensor) -> None:
        checks.check_tensor("boxes", boxes)
        (batch, count, _), levels = queries.shape, len(self.points)
        if not (
            boxes.dim() in (3, 4)
            and boxes.shape[0] in (1, batch)
            and boxes.shape[1] in (1, count)
            and boxes.shape[-1] in (2, 4)
            and (boxes.dim() == 3 or boxes.shape[2] in (1, levels))
        ):
            raise ValueError(
                f"boxes must have shape ({batch}, {count}, n) or ({batch}, {count}, {levels}, n), "
                f"where n is 4 for (cx, cy, w, h) or 2 for (x, y), not {tuple(boxes.shape)}"
            )

    def _for_each_point(self, references: Tensor) -> Tensor:
        """Return the references as (B, Q, P, n), or as (B, Q, 1, n) if all levels share one."""
        if references.dim() == 3:
            return references[:, :, None]
        if references.shape[2] == 1:
            return references
        levels = tuple(level for level, count in enumerate(self.points) for _ in range(count))
        return references.index_select(2, constant(levels, torch.int64, references.device))
