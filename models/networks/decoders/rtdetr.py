"""RT-DETR's decoder: each layer moves the boxes a little further."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.box_codes import move_boxes
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.decoders.layer import DecoderLayer
from uavkernels.models.networks.decoders.queries import (
    DecoderOutput,
    QueryDecoder,
    box_head,
    class_head,
)
from uavkernels.models.networks.layers.conv import ConvNorm
from uavkernels.models.networks.structures import Predictions


class RTDETRDecoder(QueryDecoder):
    def __init__(self, config: DetectorConfig, level_widths: Sequence[int]) -> None:
        super().__init__(config)
        depth = range(config.decoder_layers)
        self.projections = nn.ModuleList(
            ConvNorm(inputs, config.width, activation=nn.Identity) for inputs in level_widths
        )
        self.layers = nn.ModuleList(DecoderLayer(config, gated=False) for _ in depth)
        self.class_heads = nn.ModuleList(class_head(config) for _ in depth)
        self.box_heads = nn.ModuleList(box_head(config) for _ in depth)

    def forward(
        self, maps: Sequence[Tensor], noisy: NoisyQueries | None = None, supervised: bool = False
    ) -> DecoderOutput:
        maps = [project(level) for project, level in zip(self.projections, maps, strict=True)]
        queries, boxes, context, proposals = self.start(maps, noisy, supervised)
        all_logits, all_boxes = [], []
        for layer, classify, move in zip(
            self.layers, self.class_heads, self.box_heads, strict=True
        ):
            queries = layer(queries, self.embed_boxes(boxes, queries, context), boxes, context)
            all_logits.append(classify(queries))
            all_boxes.append(move_boxes(boxes, move(queries), self.config))
            boxes = all_boxes[-1].detach()
        heads = Predictions(torch.stack(all_logits), torch.stack(all_boxes))
        return DecoderOutput(heads, proposals, context.shapes)
