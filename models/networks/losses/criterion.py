"""The whole detection loss."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from uavkernels.models.networks.boxes import iou, to_corners
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.denoising import Denoising
from uavkernels.models.networks.decoders.dfine import edge_shifts
from uavkernels.models.networks.decoders.queries import DecoderOutput, EdgeDistributions
from uavkernels.models.networks.losses.distributions import distillation_loss, fine_grained_loss
from uavkernels.models.networks.losses.matching import (
    for_each_head,
    match_densely,
    match_hungarian,
    union_over_heads,
)
from uavkernels.models.networks.losses.terms import class_loss, overlap_loss
from uavkernels.models.networks.structures import Matches, Predictions, Target

WEIGHTS = {"class": 1.0, "l1": 5.0, "overlap": 2.0, "fgl": 0.15, "ddf": 1.5}
PER_OBJECT = {"class", "l1", "overlap", "fgl"}  # Divided by the batch's matches, not its images.

Losses = dict[str, Tensor]


def add_up(parts: Iterable[Losses]) -> Losses:
    total: Losses = {}
    for part in parts:
        total |= {
            name: total[name] + loss if name in total else loss for name, loss in part.items()
        }
    return total


def detection_losses(
    output: DecoderOutput,
    denoising: Denoising | None,
    targets: Sequence[Target],
    extent: Tensor,
    config: DetectorConfig,
) -> Losses:
    """Return the weighted terms, each summed over the proposals, heads and denoising queries.

    `extent` is the padded input's (width, height) over the real input's.
    """
    scale = extent.repeat(2)
    objects = Target(*map(torch.cat, zip(*targets, strict=True)))

    def part(queries: slice) -> tuple[Predictions, EdgeDistributions | None]:
        logits, boxes = (tensor[:, :, queries] for tensor in output.heads)
        edges = output.edges and EdgeDistributions(
            output.edges.logits[:, :, queries], output.edges.reference[:, queries] * scale
        )
        return Predictions(logits.to(boxes.dtype), boxes * scale), edges

    noisy = 0 if denoising is None else denoising.labels.shape[1]
    heads, edges = part(slice(noisy, None))
    logits, boxes = output.proposals
    proposals = Predictions(logits.to(boxes.dtype), boxes * scale)
    as_head = Predictions(*(tensor[None] for tensor in proposals))
    parts = []
    if config.dense_matches:
        matches = match_densely(proposals, targets, output.shapes, extent, config.dense_matches)
        parts.append(_terms(as_head, None, matches, matches, objects, config))
    else:
        heads = Predictions(*map(torch.cat, zip(as_head, heads, strict=True)))

    own = match_hungarian(heads, targets, config.matches_per_object)
    # D-FINE's GO-LSD: every head learns the boxes of the queries that any head matched.
    located = own if edges is None else for_each_head(union_over_heads(own), len(heads.logits))
    parts.append(_terms(heads, edges, own, located, objects, config))
    if denoising is not None:
        matches = for_each_head(denoising.positives, len(output.heads.logits))
        parts.append(_terms(*part(slice(noisy)), matches, matches, objects, config))
    return {name: WEIGHTS[name] * loss for name, loss in add_up(parts).items()}


def _terms(
    heads: Predictions,
    edges: EdgeDistributions | None,
    classified: Matches,
    located: Matches,
    objects: Target,
    config: DetectorConfig,
) -> Losses:
    def quality(matches: Matches) -> Tensor:
        predicted = heads.boxes.detach()[matches[:3]]
        return iou(to_corners(predicted), to_corners(objects.boxes[matches.target]))

    def per_head(matches: Matches) -> float:
        return max(1, len(matches.target) / len(heads.logits))

    positives = (*classified[:3], objects.labels[classified.target])
    predicted, true = heads.boxes[located[:3]], objects.boxes[located.target]
    overlap = overlap_loss(to_corners(predicted), to_corners(true), config)
    terms = {
        "class": class_loss(heads.logits, positives, quality(classified), config)
        / per_head(classified),
        "l1": (predicted - true).abs().sum() / per_head(located),
        "overlap": overlap.sum() / per_head(located),
    }
    if edges is not None:
        first = len(heads.logits) - len(edges.logits)  # The heads before it have plain boxes.
        refined = Matches(*(index[located.head >= first] for index in located))
        where, overlaps = (refined.head - first, refined.image, refined.query), quality(refined)
        shifts = edge_shifts(edges.reference[where[1:]], to_corners(objects.boxes[refined.target]))
        confidence = heads.logits[-1].detach().amax(-1).sigmoid()
        terms["fgl"] = fine_grained_loss(edges.logits[where], shifts, overlaps) / per_head(located)
        terms["ddf"] = distillation_loss(edges.logits, confidence, where, overlaps)
    return terms
