import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.ops.constants import constant


class MultiScaleDeformableAttention(nn.Module):
    """Each query samples `points[level]` places per head around its reference box.

    RT-DETR projects the values and the output; D-FINE does neither.
    """

    def __init__(
        self, width: int, heads: int = 8, points: Sequence[int] = (4, 4, 4), *, project: bool = True
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"heads ({heads}) must divide width ({width})")
        self.heads, self.points = heads, list(points)
        self.sampling_offsets = nn.Linear(width, heads * sum(points) * 2)
        self.attention_weights = nn.Linear(width, heads * sum(points))
        self.value_proj = nn.Linear(width, width) if project else nn.Identity()
        self.output_proj = nn.Linear(width, width) if project else nn.Identity()
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts on a ray of its own, whose last point lies on the box's edge."""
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
        """Queries (B, Q, width) with boxes (B, Q, 4) as normalised cx, cy, w, h read the tokens
        (B, S, width) of levels with the given (H, W)."""
        value = self.value_proj(tokens).unflatten(-1, (self.heads, -1))
        sampled = ops.multi_scale_deformable_attention(
            value, shapes, *self.sampling_points(queries, boxes), self.points
        )
        return self.output_proj(sampled)

    def sampling_points(self, queries: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Locations (B, Q, heads, P, 2), and weights (B, Q, heads, P) that sum to 1 in a head."""
        exact = torch.promote_types(boxes.dtype, torch.float32)
        offsets = self.sampling_offsets(queries).unflatten(-1, (self.heads, -1, 2)).to(exact)
        weights = self.attention_weights(queries).unflatten(-1, (self.heads, -1)).to(exact)
        centres, sides = boxes[:, :, None, None].to(exact).chunk(2, dim=-1)
        spacings = tuple(0.5 / count for count in self.points for _ in range(count))
        spacing = constant(spacings, exact, centres.device)
        return centres + offsets * (sides * spacing[:, None]), weights.softmax(-1)
