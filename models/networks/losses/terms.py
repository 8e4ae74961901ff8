"""The loss terms, before any weight or average."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uavkernels.models.networks.boxes import generalised_iou, iou
from uavkernels.models.networks.config import DetectorConfig

FOCALER_FULL_MARKS = 0.95  # The IoU above which Focaler-IoU and AdaptDist-IoU ask for no more.
WISE_ALPHA, WISE_DELTA, WISE_MOMENTUM = 1.7, 2.7, 0.01
MAL_GAMMA = 1.5


class WiseGain(nn.Module):
    """Wise-IoU's weight for each box. It is highest for those of ordinary quality.

    The running mean that defines ordinary is a buffer, so it is saved, restored and shared among
    ranks as BatchNorm's statistics are.
    """

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    @torch.no_grad()
    def forward(self, iou_losses: Tensor) -> Tensor:
        if self.training and iou_losses.numel():
            self.mean.lerp_(iou_losses.mean().to(self.mean.dtype), WISE_MOMENTUM)
        outlier_degree = iou_losses / self.mean
        return outlier_degree / (WISE_DELTA * WISE_ALPHA ** (outlier_degree - WISE_DELTA))


def build_wise_gain(config: DetectorConfig) -> WiseGain | None:
    """Return the state that a config's box loss keeps, or None if it keeps none."""
    return WiseGain() if "wise" in config.box_loss else None


def overlap_loss(
    predicted: Tensor, true: Tensor, config: DetectorConfig, wise_gain: WiseGain | None = None
) -> Tensor:
    """Return one loss for each pair of boxes, which are given by their normalised corners."""
    name = config.box_loss
    if name == "giou":
        return 1 - generalised_iou(predicted, true)

    overlap = iou(predicted, true)
    if name.endswith("giou"):
        penalty = overlap - generalised_iou(predicted, true)
    else:
        # MPDIoU divides by the input's squared diagonal, which is 2.
        penalty = (predicted - true).square().sum(-1) / (config.adhw if name == "adaptdist" else 2)
    if name == "adaptdist" or "focaler" in name:
        overlap = (overlap / FOCALER_FULL_MARKS).clamp(max=1)
    loss = 1 - overlap + penalty
    if "wise" not in name:
        return loss
    assert wise_gain is not None
    return wise_gain(1 - overlap) * loss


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
