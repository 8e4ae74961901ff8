"""RT-DETR's decoder: the best-scoring tokens become queries, and each layer refines their boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uavkernels.models.boxes import to_logits
from uavkernels.models.config import DetectorConfig
from uavkernels.models.decoders.denoising import Denoising
from uavkernels.models.layers.conv import ConvNorm, Foldable
from uavkernels.models.layers.reshaping import to_tokens
from uavkernels.models.layers.transformer import SelfAttention, mlp
from uavkernels.models.structures import Predictions
from uavkernels.nn import MultiScaleDeformableAttention

Shapes = list[tuple[int, int]]

ANCHOR_SIDE = 0.05
PRIOR_PROBABILITY = 0.01


class DecoderOutput(NamedTuple):
    layers: Predictions  # (layers, B, denoising and ordinary queries, ...)
    proposals: Predictions  # Of the selected tokens, or of all if the loss matches densely.
    shapes: Shapes


def _class_head(config: DetectorConfig) -> nn.Linear:
    head = nn.Linear(config.width, config.num_classes)
    nn.init.constant_(head.bias, math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY)))
    return head


def _box_head(config: DetectorConfig) -> nn.Sequential:
    head = mlp(config.width, config.width, config.width, 4)
    for parameter in head[-1].parameters():
        nn.init.zeros_(parameter)
    return head


def make_anchors(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(S, 4): a box on every token, twice as large on each level."""
    anchors = []
    for level, shape in enumerate(shapes):
        axes = [(torch.arange(side, device=device, dtype=dtype) + 0.5) / side for side in shape]
        y, x = torch.meshgrid(*axes, indexing="ij")
        side = torch.full_like(x, ANCHOR_SIDE * 2**level)
        anchors.append(torch.stack([x, y, side, side], dim=-1).flatten(0, 1))
    return torch.cat(anchors)


class QuerySelection(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Sequential(
            nn.Linear(config.width, config.width), nn.LayerNorm(config.width)
        )
        self.class_head = _class_head(config)
        self.box_head = _box_head(config)

    def forward(
        self, tokens: Tensor, shapes: Shapes, dense: bool
    ) -> tuple[Tensor, Tensor, Predictions]:
        """The queries, their boxes, and the proposals that the loss sees."""
        # Boxes stay in float32: one bfloat16 step near 1 is several pixels.
        exact = torch.promote_types(tokens.dtype, torch.float32)
        anchors = make_anchors(shapes, tokens.device, exact)
        anchor_logits = torch.logit(anchors)
        if self.config.mask_border_anchors:
            inside = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdim=True)
            tokens, anchor_logits = tokens * inside, anchor_logits.where(inside, torch.inf)

        tokens = self.embed(tokens)
        logits = self.class_head(tokens)
        best = logits.amax(-1).topk(min(self.config.num_queries, tokens.shape[1])).indices

        def pick(per_token: Tensor) -> Tensor:
            return per_token.gather(1, best[..., None].expand(-1, -1, per_token.shape[-1]))

        queries = pick(tokens)
        if dense:
            boxes = (self.box_head(tokens) + anchor_logits).sigmoid()
            return queries.detach(), pick(boxes.detach()), Predictions(logits, boxes)
        boxes = (self.box_head(queries) + anchor_logits[best]).sigmoid()
        return queries.detach(), boxes.detach(), Predictions(pick(logits), boxes)


class DecoderLayer(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width = config.width
        self.self_attention = SelfAttention(width, config.heads)
        self.self_attention_norm = nn.LayerNorm(width)
        self.cross_attention = MultiScaleDeformableAttention(width, config.heads, config.points)
        self.cross_attention_norm = nn.LayerNorm(width)
        self.feedforward = mlp(width, config.feedforward_width, width)
        self.feedforward_norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        boxes: Tensor,
        tokens: Tensor,
        shapes: Shapes,
        visible: Tensor | None,
    ) -> Tensor:
        x = self.self_attention_norm(x + self.self_attention(x, position, visible))
        x = self.cross_attention_norm(x + self.cross_attention(x + position, boxes, tokens, shapes))
        return self.feedforward_norm(x + self.feedforward(x))


class RTDETRDecoder(Foldable):
    def __init__(self, config: DetectorConfig, level_widths: Sequence[int]) -> None:
        super().__init__()
        width, depth = config.width, range(config.decoder_layers)
        self.projections = nn.ModuleList(
            ConvNorm(inputs, width, activation=nn.Identity) for inputs in level_widths
        )
        self.selection = QuerySelection(config)
        self.position = mlp(4, 2 * width, width)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in depth)
        self.class_heads = nn.ModuleList(_class_head(config) for _ in depth)
        self.box_heads = nn.ModuleList(_box_head(config) for _ in depth)
        self.label_embedding: nn.Embedding | None = None
        if config.denoising_queries:
            padding = config.num_classes
            self.label_embedding = nn.Embedding(padding + 1, width, padding_idx=padding)

    def forward(
        self, maps: Sequence[Tensor], denoising: Denoising | None = None, dense: bool = False
    ) -> DecoderOutput:
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        projected = (project(level) for project, level in zip(self.projections, maps, strict=True))
        tokens = torch.cat([to_tokens(level) for level in projected], dim=1)
        queries, boxes, proposals = self.selection(tokens, shapes, dense)

        visible = None
        if denoising is not None:
            assert self.label_embedding is not None
            visible = denoising.visibility(queries.shape[1])
            queries = torch.cat([self.label_embedding(denoising.labels), queries], dim=1)
            boxes = torch.cat([to_logits(denoising.boxes).sigmoid(), boxes], dim=1)

        all_logits, all_boxes = [], []
        for layer, class_head, box_head in zip(
            self.layers, self.class_heads, self.box_heads, strict=True
        ):
            position = self.position(boxes.to(queries.dtype))
            queries = layer(queries, position, boxes, tokens, shapes, visible)
            all_logits.append(class_head(queries))
            all_boxes.append((box_head(queries) + to_logits(boxes)).sigmoid())
            boxes = all_boxes[-1].detach()
        layers = Predictions(torch.stack(all_logits), torch.stack(all_boxes))
        return DecoderOutput(layers, proposals, shapes)

    def fold(self) -> None:
        self.label_embedding = None
