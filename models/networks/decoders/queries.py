"""What the decoders share: the best-scoring tokens become queries, beside the denoising ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uavkernels.models.networks.boxes import to_logits
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.denoising import Denoising
from uavkernels.models.networks.layers.conv import Foldable
from uavkernels.models.networks.layers.reshaping import to_tokens
from uavkernels.models.networks.layers.transformer import mlp
from uavkernels.models.networks.structures import Predictions

Shapes = list[tuple[int, int]]

ANCHOR_SIDE = 0.05
PRIOR_PROBABILITY = 0.01


class EdgeDistributions(NamedTuple):
    logits: Tensor  # (layers, B, queries, 4, bins), for the last heads.
    reference: Tensor  # (B, queries, 4): the boxes whose edges they move.


class DecoderOutput(NamedTuple):
    heads: Predictions  # (heads, B, denoising and ordinary queries, ...); the last is the answer.
    proposals: Predictions  # Of the selected tokens, or of all if the loss matches densely.
    shapes: Shapes
    edges: EdgeDistributions | None = None


class Context(NamedTuple):
    """What the queries attend to."""

    tokens: Tensor
    shapes: Shapes
    visible: Tensor | None  # Among themselves.


def class_head(config: DetectorConfig) -> nn.Linear:
    head = nn.Linear(config.width, config.num_classes)
    nn.init.constant_(head.bias, math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY)))
    return head


def zero_output_mlp(*widths: int) -> nn.Sequential:
    """Build an MLP whose output starts at zero."""
    head = mlp(*widths)
    for parameter in head[-1].parameters():
        nn.init.zeros_(parameter)
    return head


def box_head(config: DetectorConfig, outputs: int = 4) -> nn.Sequential:
    return zero_output_mlp(config.width, config.width, config.width, outputs)


def make_anchors(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a box on every token, of shape (S, 4). Each level's boxes are twice as large."""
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
        self.class_head = class_head(config)
        self.box_head = box_head(config)

    def forward(
        self, tokens: Tensor, shapes: Shapes, dense: bool
    ) -> tuple[Tensor, Tensor, Predictions]:
        """Return the best tokens as queries, their boxes, and the proposals for the loss."""
        # Boxes stay in float32: one bfloat16 step near 1 is several pixels.
        box_dtype = torch.promote_types(tokens.dtype, torch.float32)
        anchors = make_anchors(shapes, tokens.device, box_dtype)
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


class QueryDecoder(Foldable):
    """Subclasses are called with (maps, denoising=None, supervised=False) for a DecoderOutput."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.selection = QuerySelection(config)
        self.position = mlp(4, 2 * config.width, config.width)
        self.label_embedding: nn.Embedding | None = None
        if config.denoising_queries:
            padding = config.num_classes
            self.label_embedding = nn.Embedding(padding + 1, config.width, padding_idx=padding)

    def start(
        self, maps: Sequence[Tensor], denoising: Denoising | None, supervised: bool
    ) -> tuple[Tensor, Tensor, Context, Predictions]:
        """Return the first queries, their boxes, what they attend to, and the proposals."""
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        tokens = torch.cat([to_tokens(level) for level in maps], dim=1)
        dense = supervised and self.config.dense_matches > 0
        queries, boxes, proposals = self.selection(tokens, shapes, dense)
        visible = None
        if denoising is not None:
            assert self.label_embedding is not None
            visible = denoising.visibility(queries.shape[1])
            queries = torch.cat([self.label_embedding(denoising.labels), queries], dim=1)
            boxes = torch.cat([to_logits(denoising.boxes).sigmoid(), boxes], dim=1)
        return queries, boxes, Context(tokens, shapes, visible), proposals

    def fold(self) -> None:
        self.label_embedding = None
