"""D-FINE's decoder: each layer sharpens a distribution over where each edge of a box lies."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uavkernels.models.networks.boxes import to_centres
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.box_codes import move_boxes
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.decoders.layer import DecoderLayer
from uavkernels.models.networks.decoders.queries import (
    DecoderOutput,
    EdgeDistributions,
    QueryDecoder,
    box_head,
    class_head,
    zero_output_mlp,
)
from uavkernels.models.networks.structures import Predictions
from uavkernels.ops.constants import constant

_OUTWARD = [*(3 ** (i / 15) - 1 for i in range(1, 16)), 4.0]
# How far each bin moves an edge outward, in quarters of the reference box's side.
BINS = (*(-shift for shift in reversed(_OUTWARD)), 0.0, *_OUTWARD)
TOP_PROBABILITIES = 4


def move_edges(reference: Tensor, shifts: Tensor) -> Tensor:
    """Return the box whose left, top, right and bottom edges lie `shifts` bin units further out."""
    centres, sides = reference.chunk(2, dim=-1)
    before, after = (2 + shifts).chunk(2, dim=-1)
    return to_centres(
        torch.cat([centres - before * sides / 4, centres + after * sides / 4], dim=-1)
    )


def edge_shifts(reference: Tensor, corners: Tensor) -> Tensor:
    """Return the shifts that move a reference box's edges onto these corners."""
    centres, sides = reference.chunk(2, dim=-1)
    distances = torch.cat([centres - corners[..., :2], corners[..., 2:] - centres], dim=-1)
    return 4 * distances / torch.cat([sides, sides], dim=-1).clamp(min=1e-12) - 2


class QualityHead(nn.Module):
    """Sharp edge distributions raise a query's class logits."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = zero_output_mlp(4 * (TOP_PROBABILITIES + 1), 64, 1)

    def forward(self, probabilities: Tensor) -> Tensor:
        top = probabilities.topk(TOP_PROBABILITIES).values
        return self.mlp(torch.cat([top, top.mean(-1, keepdim=True)], dim=-1).flatten(-2))


class DFINEDecoder(QueryDecoder):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__(config)
        depth = range(config.decoder_layers)
        self.layers = nn.ModuleList(DecoderLayer(config, gated=True) for _ in depth)
        self.plain_box_head = box_head(config)
        self.edge_heads = nn.ModuleList(box_head(config, 4 * len(BINS)) for _ in depth)
        self.class_heads = nn.ModuleList(class_head(config) for _ in depth)
        self.quality_heads = nn.ModuleList(QualityHead() for _ in depth)

    def forward(
        self, maps: Sequence[Tensor], noisy: NoisyQueries | None = None, supervised: bool = False
    ) -> DecoderOutput:
        """Decode the maps. If `supervised`, return the first plain box and every layer's head."""
        queries, boxes, context, proposals = self.start(maps, noisy, supervised)
        bins = constant(BINS, boxes.dtype, boxes.device)
        heads: list[Predictions] = []
        edge_logits: list[Tensor] = []
        for index, (layer, refine) in enumerate(zip(self.layers, self.edge_heads, strict=True)):
            earlier = queries.detach()
            position = self.embed_boxes(boxes, queries, context).clamp(-10, 10)
            queries = layer(queries, position, boxes, context)
            if index == 0:
                plain = move_boxes(boxes, self.plain_box_head(queries), self.config)
                reference = plain.detach()
            change = refine(queries + earlier if index else queries).to(boxes.dtype)
            change = change.unflatten(-1, (4, -1))
            edge_logits.append(edge_logits[-1] + change if index else change)
            probabilities = edge_logits[-1].softmax(-1)
            # Not a matrix product, which autocast would run in half precision.
            refined = move_edges(reference, (probabilities * bins).sum(-1))
            boxes = refined.detach()

            from_the_end = index - len(self.layers)
            if supervised or from_the_end == -1:
                logits = self.class_heads[from_the_end](queries)
                if supervised and index == 0:
                    heads.append(Predictions(logits, plain))
                quality = self.quality_heads[from_the_end](probabilities.to(queries.dtype))
                heads.append(Predictions(logits + quality, refined))
        stacked = Predictions(*map(torch.stack, zip(*heads, strict=True)))
        edges = EdgeDistributions(torch.stack(edge_logits), reference) if supervised else None
        return DecoderOutput(stacked, proposals, context.shapes, edges)

    def fold(self) -> None:
        super().fold()
        self.class_heads, self.quality_heads = self.class_heads[-1:], self.quality_heads[-1:]
