"""The loss terms, before any weight or average."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.models.networks.boxes import generalised_iou, iou
from uavkernels.models.networks.config import DetectorConfig

ADAPTDIST_FULL_MARKS = 0.95  # The IoU above which AdaptDist-IoU asks for no more.
MAL_GAMMA = 1.5


def overlap_loss(predicted: Tensor, true: Tensor, config: DetectorConfig) -> Tensor:
    """Return one loss for each pair of boxes, which are given by their normalised corners."""
    if config.box_loss == "giou":
        return 1 - generalised_iou(predicted, true)
    corner_distances = (predicted - true).square().sum(-1)
    if config.box_loss == "mpdiou":
        return 1 - iou(predicted, true) + corner_distances / 2  # The input's squared diagonal.
    stretched = (iou(predicted, true) / ADAPTDIST_FULL_MARKS).clamp(max=1)
    return 1 - stretched + corner_distances / config.adhw


def class_loss(
    logits: Tensor,
    positives: tuple[Tensor, ...],
    quality: Tensor,
    config: DetectorConfig,
    shares: Tensor | float = 1.0,
) -> Tensor:
    """Return the sum of each logit's loss times its share. `positives` should give their IoU."""
    scores = logits.detach().sigmoid()
    wanted = torch.zeros_like(scores)
    if config.class_loss == "vfl":
        weight = 0.75 * scores.square()
        wanted[positives] = weight[positives] = quality
    else:
        weight = scores * scores.sqrt()  # The power MAL_GAMMA, several times faster.
        wanted[positives], weight[positives] = quality**MAL_GAMMA, torch.ones_like(quality)
    return F.binary_cross_entropy_with_logits(logits, wanted, weight * shares, reduction="sum")
