"""One post-norm decoder layer."""

import torch
from torch import Tensor, nn

from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.queries import Context, zero_output_mlp
from uavkernels.models.networks.layers.trained import as_trained
from uavkernels.models.networks.layers.transformer import SelfAttention, mlp
from uavkernels.nn import MultiScaleDeformableAttention


class DecoderLayer(nn.Module):
    """D-FINE's is `gated`: a learned gate replaces the sampling's projections and residual sum."""

    def __init__(self, config: DetectorConfig, gated: bool) -> None:
        super().__init__()
        width = config.width
        # Without it, what a query finds depends on no other, however many a tile has.
        self.self_attention = None if config.local else SelfAttention(width, config.heads)
        self.self_attention_norm = nn.LayerNorm(width)
        self.cross_attention = MultiScaleDeformableAttention(
            width, config.heads, config.points, project=not gated
        )
        if not gated:  # It maps every token, and so is the largest product here.
            self.cross_attention.value_proj = as_trained(self.cross_attention.value_proj)
        self.gate = zero_output_mlp(2 * width, 2 * width) if gated else None
        self.cross_attention_norm = nn.LayerNorm(width)
        self.feedforward = mlp(width, config.feedforward_width, width)
        self.feedforward_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, position: Tensor, boxes: Tensor, context: Context) -> Tensor:
        if self.self_attention is None:
            x = self.self_attention_norm(x + position)
        else:
            x = self.self_attention_norm(x + self.self_attention(x, position, context.visible))
        sampled = self.cross_attention(x + position, boxes, context.tokens, context.shapes)
        if self.gate is not None:
            kept, admitted = self.gate(torch.cat([x, sampled], dim=-1)).sigmoid().chunk(2, dim=-1)
            x, sampled = kept * x, admitted * sampled
        x = self.cross_attention_norm(x + sampled)
        return self.feedforward_norm(x + self.feedforward(x))
