"""D-FINE's two losses on edge distributions."""

import torch
from torch import Tensor

from uavkernels.models.networks.decoders.dfine import BINS

TEMPERATURE = 5.0


def fine_grained_loss(logits: Tensor, shifts: Tensor, quality: Tensor) -> Tensor:
    """Return FGL, the cross-entropy on the two bins around each true edge, weighted by the IoU.

    `logits` is (N, 4, bins), `shifts` (N, 4) and `quality` (N,).
    """
    bins = shifts.new_tensor(BINS)
    upper = torch.bucketize(shifts.contiguous(), bins, right=True).clamp(1, len(BINS) - 1)
    share = ((shifts - bins[upper - 1]) / (bins[upper] - bins[upper - 1])).clamp(0, 1)
    below, above = logits.log_softmax(-1).gather(-1, torch.stack([upper - 1, upper], -1)).unbind(-1)
    return -(quality[:, None] * torch.lerp(below, above, share)).sum()


def distillation_loss(
    logits: Tensor, confidence: Tensor, matched: tuple[Tensor, ...], quality: Tensor
) -> Tensor:
    """Return DDF, in which the last layer teaches the earlier ones.

    `logits` is (layers, B, Q, 4, bins). Queries at the index `matched` are weighted by their IoU,
    and the others by the teacher's `confidence` (B, Q).
    """
    softened = (logits / TEMPERATURE).log_softmax(-1)
    teacher = softened[-1].detach()
    divergence = TEMPERATURE**2 * (teacher.exp() * (teacher - softened[:-1])).sum(-1).mean(-1)
    weights = confidence.expand(len(logits), -1, -1).index_put(matched, quality)
    is_matched = torch.zeros_like(weights).index_put(matched, torch.ones_like(quality))

    # The means over matched and unmatched queries mix in proportion to the roots of their counts.
    groups = torch.stack([is_matched, 1 - is_matched])[:, :-1]
    sums, roots = (groups * weights[:-1] * divergence).sum((2, 3)), groups.sum((2, 3)).sqrt()
    return ((sums / roots.clamp(min=1)).sum(0) / roots.sum(0)).sum()
