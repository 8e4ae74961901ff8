"""D-FINE's two losses on edge distributions."""

import numpy as np
import torch
from torch import Tensor

from uavkernels.models.networks.decoders.dfine import BINS
from uavkernels.ops.constants import constant

TEMPERATURE = 5.0


def fine_grained_loss(logits: Tensor, shifts: Tensor, quality: Tensor) -> Tensor:
    """Return FGL, the cross-entropy on the two bins around each true edge, weighted by the IoU.

    `logits` is (N, 4, bins), `shifts` (N, 4) and `quality` (N,).
    """
    bins = constant(BINS, shifts.dtype, shifts.device)
    upper = torch.bucketize(shifts.contiguous(), bins, right=True).clamp(1, len(BINS) - 1)
    around = torch.stack([upper - 1, upper], -1)
    low, high = bins[around].unbind(-1)
    share = ((shifts - low) / (high - low)).clamp(0, 1)
    weights = torch.stack([share - 1, -share], -1) * quality[:, None, None]
    return (logits.log_softmax(-1).gather(-1, around) * weights).sum()


def distillation_loss(
    logits: Tensor, confidence: Tensor, matched: Tensor, quality: Tensor, shares: Tensor
) -> Tensor:
    """Return DDF, in which the last layer teaches the earlier ones.

    `logits` is (layers, N, 4, bins), and `shares` (layers - 1, N). The queries at `matched`, which
    counts through the layers, are weighted by their IoU, and the others by the teacher's
    `confidence` (N,).
    """
    softened = (logits / TEMPERATURE).log_softmax(-1)
    teacher = softened[-1].detach()
    weights = confidence.repeat(len(logits)).index_put_((matched,), quality).view(len(logits), -1)
    weights = weights[:-1] * shares * (TEMPERATURE**2 / 4)  # It is a mean over the four edges.
    return ((teacher.exp() * (teacher - softened[:-1])).sum((2, 3)) * weights).sum()


def distillation_shares(is_matched: np.ndarray) -> np.ndarray:
    """Return each query's share (layers, B, Q) in its layer's DDF.

    The means over matched and unmatched queries mix in proportion to the roots of their counts.
    """
    matched, unmatched = (np.sqrt(m.sum((1, 2), keepdims=True)) for m in (is_matched, ~is_matched))
    return 1 / (np.where(is_matched, matched, unmatched) * (matched + unmatched))
