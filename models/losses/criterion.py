"""The whole training loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uavkernels.models.boxes import iou, to_corners
from uavkernels.models.config import DetectorConfig
from uavkernels.models.decoders.denoising import Denoising
from uavkernels.models.decoders.rtdetr import DecoderOutput
from uavkernels.models.losses.matching import match_densely, match_hungarian
from uavkernels.models.losses.terms import class_loss, overlap_loss
from uavkernels.models.structures import Matches, Predictions, Target

L1_WEIGHT, OVERLAP_WEIGHT = 5.0, 2.0


def detection_losses(
    output: DecoderOutput,
    denoising: Denoising | None,
    targets: Sequence[Target],
    extent: Tensor,
    config: DetectorConfig,
) -> dict[str, Tensor]:
    """The weighted terms, each summed over the proposals, every layer and the denoising queries.

    `extent` is the padded input's (width, height) over the real input's.
    """

    def as_seen(logits: Tensor, boxes: Tensor) -> Predictions:
        return Predictions(logits.to(boxes.dtype), boxes * extent.repeat(2))

    layers, proposals = as_seen(*output.layers), as_seen(*output.proposals)
    noisy = 0 if denoising is None else denoising.labels.shape[1]
    ordinary = Predictions(*(part[:, :, noisy:] for part in layers))
    stacked_proposals = Predictions(*(part[None] for part in proposals))
    if config.dense_matches:
        proposed = match_densely(proposals, targets, output.shapes, extent, config.dense_matches)
    else:
        proposed = match_hungarian(stacked_proposals, targets, config.matches_per_object)

    supervised = [
        (stacked_proposals, proposed),
        (ordinary, match_hungarian(ordinary, targets, config.matches_per_object)),
    ]
    if denoising is not None:
        depth = len(layers.logits)
        head, *rest = (index.repeat(depth, 1) for index in denoising.positives)
        head = head + torch.arange(depth, device=head.device)[:, None]
        matches = Matches(*(index.flatten() for index in (head, *rest)))
        supervised.append((Predictions(*(part[:, :, :noisy] for part in layers)), matches))

    objects = Target(*map(torch.cat, zip(*targets, strict=True)))
    total = torch.stack([_terms(*pair, objects, config) for pair in supervised]).sum(0)
    return dict(zip(("class", "l1", "overlap"), total, strict=True))


def _terms(heads: Predictions, matches: Matches, objects: Target, config: DetectorConfig) -> Tensor:
    where = (matches.head, matches.image, matches.query)
    predicted, true = heads.boxes[where], objects.boxes[matches.target]
    corners, true_corners = to_corners(predicted), to_corners(true)
    positives = (*where, objects.labels[matches.target])
    terms = [
        class_loss(heads.logits, positives, iou(corners.detach(), true_corners), config),
        L1_WEIGHT * (predicted - true).abs().sum(),
        OVERLAP_WEIGHT * overlap_loss(corners, true_corners, config).sum(),
    ]
    matches_per_head = len(matches.target) / len(heads.logits)
    return torch.stack(terms) / max(1, matches_per_head)
