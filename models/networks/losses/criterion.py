"""The whole detection loss."""

from collections.abc import Iterable

import torch
from torch import Tensor

from uavkernels.models.networks.boxes import iou, to_corners
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.decoders.denoising import Denoising
from uavkernels.models.networks.decoders.dfine import edge_shifts
from uavkernels.models.networks.decoders.queries import DecoderOutput
from uavkernels.models.networks.losses.assignment import assign
from uavkernels.models.networks.losses.distributions import distillation_loss, fine_grained_loss
from uavkernels.models.networks.losses.terms import WiseGain, class_loss, overlap_loss
from uavkernels.models.networks.structures import Objects, Predictions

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
    objects: Objects,
    extent: Tensor,
    config: DetectorConfig,
    wise_gain: WiseGain | None = None,
) -> Losses:
    """Return the weighted terms, each summed over the proposals, heads and denoising queries.

    `extent` is the padded input's (width, height) over the real input's.
    """
    scale = extent.repeat(2)
    logits, boxes = (
        torch.cat([of_proposals.flatten(0, -2), of_heads.flatten(0, -2)])
        for of_proposals, of_heads in zip(output.proposals, output.heads, strict=True)
    )
    table = Predictions(logits.to(boxes.dtype), boxes * scale)
    chosen = assign(table, output, denoising, objects, extent, config)

    predicted = table.boxes.index_select(0, chosen.box_rows)
    true = objects.boxes[chosen.box_targets]
    corners, true_corners = to_corners(predicted), to_corners(true)
    box_quality = class_quality = iou(corners.detach(), true_corners)
    if output.edges is not None:  # Only then do the two lists differ.
        pair = table.boxes.detach()[chosen.class_rows], objects.boxes[chosen.class_targets]
        class_quality = iou(*map(to_corners, pair))
    positives = chosen.class_rows, objects.labels[chosen.class_targets]
    overlap = overlap_loss(corners, true_corners, config, wise_gain)
    terms = {
        "class": class_loss(table.logits, positives, class_quality, config, chosen.class_shares),
        "l1": ((predicted - true).abs() * chosen.box_shares[:, None]).sum(),
        "overlap": (overlap * chosen.box_shares).sum(),
    }
    if output.edges is not None:
        edges, quality = output.edges.logits.flatten(1, 2), box_quality[chosen.refined]
        reference = output.edges.reference.flatten(0, 1)[chosen.edge_rows % edges.shape[1]]
        terms["fgl"] = fine_grained_loss(
            edges.flatten(0, 1).index_select(0, chosen.edge_rows),
            edge_shifts(reference * scale, true_corners[chosen.refined]),
            quality * chosen.box_shares[chosen.refined],
        )
        confidence = table.logits.detach()[-edges.shape[1] :].amax(-1).sigmoid()
        terms["ddf"] = distillation_loss(
            edges, confidence, chosen.edge_rows, quality, chosen.distilled_shares
        )
    return {name: WEIGHTS[name] * loss for name, loss in terms.items()}
