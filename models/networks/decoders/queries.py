"""What the decoders share: the best-scoring tokens become queries, beside the denoising ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from uavkernels.models.networks.boxes import to_logits
from uavkernels.models.networks.config import WINDOW, DetectorConfig
from uavkernels.models.networks.decoders.box_codes import (
    FINEST_STRIDE,
    Shapes,
    make_anchors,
    move_in_proportion,
    position_code,
)
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.layers.conv import Foldable
from uavkernels.models.networks.layers.reshaping import to_tokens
from uavkernels.models.networks.layers.trained import Linear
from uavkernels.models.networks.layers.transformer import mlp
from uavkernels.models.networks.losses.terms import build_wise_gain
from uavkernels.models.networks.structures import Predictions
from uavkernels.ops.constants import cached_table

PRIOR_PROBABILITY = 0.01


class EdgeDistributions(NamedTuple):
    logits: Tensor  # (layers, B, queries, 4, bins), for the last heads.
    reference: Tensor  # (B, queries, 4): the boxes whose edges they move.


class DecoderOutput(NamedTuple):
    heads: Predictions  # (heads, B, denoising and ordinary queries, ...); the last is the answer.
    proposals: Predictions  # Of the selected tokens, or of all if the loss matches densely.
    shapes: Shapes
    edges: EdgeDistributions | None = None

    def without_first(self, count: int) -> "DecoderOutput":
        """Return the output of all but the first `count` queries."""
        edges = self.edges
        if edges is not None:
            edges = EdgeDistributions(edges.logits[:, :, count:], edges.reference[:, count:])
        heads = Predictions(*(column[:, :, count:] for column in self.heads))
        return self._replace(heads=heads, edges=edges)


class Context(NamedTuple):
    """What the queries attend to."""

    tokens: Tensor
    shapes: Shapes
    visible: Tensor | None  # Among themselves.


def class_head(config: DetectorConfig) -> nn.Linear:
    head = Linear(config.width, config.num_classes)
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


def count_queries(config: DetectorConfig, size: tuple[int, int]) -> int:
    """Return the queries for a padded input of this height and width, if it has that many tokens.

    A local network's grow with the mean side, not the area, as most of a large tile is empty.
    """
    if not config.local:
        return config.num_queries
    count = torch.sym_max(config.num_queries, config.num_queries * sum(size) // (2 * WINDOW))
    return cast(int, count)  # It is a symbol only while an export with free sides is traced.


class QuerySelection(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Sequential(Linear(config.width, config.width), nn.LayerNorm(config.width))
        self.class_head = class_head(config)
        self.box_head = box_head(config)

    def forward(
        self, tokens: Tensor, shapes: Shapes, dense: bool
    ) -> tuple[Tensor, Tensor, Predictions]:
        """Return the best tokens as queries, their boxes, and the proposals for the loss."""
        # Boxes stay in float32: one bfloat16 step near 1 is several pixels.
        box_dtype = torch.promote_types(tokens.dtype, torch.float32)
        if self.training and not torch.compiler.is_compiling():  # A run has few sizes.
            arguments = tuple(shapes), torch.device("cpu"), box_dtype, self.config.local
            anchors = cached_table(tokens.device, make_anchors, *arguments)
        else:
            anchors = make_anchors(shapes, tokens.device, box_dtype, self.config.local)
        codes = anchors if self.config.local else torch.logit(anchors)
        if self.config.mask_border_anchors:
            inside = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdim=True)
            tokens = tokens * inside
            if not self.config.local:
                codes = codes.where(inside, torch.inf)

        tokens = self.embed(tokens)
        logits = self.class_head(tokens)
        height, width = shapes[0]
        count = count_queries(self.config, (FINEST_STRIDE * height, FINEST_STRIDE * width))
        best = logits.amax(-1).topk(torch.sym_min(count, tokens.shape[1])).indices

        def pick(per_token: Tensor) -> Tensor:
            return per_token.gather(1, best[..., None].expand(-1, -1, per_token.shape[-1]))

        queries = pick(tokens)
        if dense:
            boxes = self._propose(tokens, codes)
            return queries.detach(), pick(boxes.detach()), Predictions(logits, boxes)
        boxes = self._propose(queries, codes[best])
        return queries.detach(), boxes.detach(), Predictions(pick(logits), boxes)

    def _propose(self, tokens: Tensor, anchor_codes: Tensor) -> Tensor:
        if self.config.local:
            return move_in_proportion(anchor_codes, self.box_head(tokens))
        return (self.box_head(tokens) + anchor_codes).sigmoid()


class QueryDecoder(Foldable):
    """Subclasses are called with (maps, noisy=None, supervised=False) for a DecoderOutput."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.selection = QuerySelection(config)
        self.position = mlp(2 if config.local else 4, 2 * config.width, config.width)
        self.label_embedding: nn.Embedding | None = None
        if config.denoising_queries:
            padding = config.num_classes
            self.label_embedding = nn.Embedding(padding + 1, config.width, padding_idx=padding)
        self.wise_gain = build_wise_gain(config)

    def start(
        self, maps: Sequence[Tensor], noisy: NoisyQueries | None, supervised: bool
    ) -> tuple[Tensor, Tensor, Context, Predictions]:
        """Return the first queries, their boxes, what they attend to, and the proposals."""
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        tokens = torch.cat([to_tokens(level) for level in maps], dim=1)
        dense = supervised and self.config.dense_matches > 0
        queries, boxes, proposals = self.selection(tokens, shapes, dense)
        visible = None
        if noisy is not None:
            assert self.label_embedding is not None
            visible = noisy.visibility(queries.shape[1])
            queries = torch.cat([self.label_embedding(noisy.labels), queries], dim=1)
            boxes = torch.cat([to_logits(noisy.boxes).sigmoid(), boxes], dim=1)
        return queries, boxes, Context(tokens, shapes, visible), proposals

    def embed_boxes(self, boxes: Tensor, queries: Tensor, context: Context) -> Tensor:
        """Return the position embeddings of the queries' boxes."""
        return self.position(position_code(boxes, context.shapes, self.config).to(queries.dtype))

    def fold(self) -> None:
        self.label_embedding = None
