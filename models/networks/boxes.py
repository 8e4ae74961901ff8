"""Box arithmetic that broadcasts over leading dimensions. Corners are (x0, y0, x1, y1)."""

import torch
from torch import Tensor

_TINY = 1e-12  # Far below the area of one pixel of any input, in normalised units.


def to_corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes.chunk(2, dim=-1)
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def to_centres(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def to_logits(boxes: Tensor) -> Tensor:
    return torch.logit(boxes, eps=1e-5)


def _overlap_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    ax0, ay0, ax1, ay1 = a.unbind(-1)
    bx0, by0, bx1, by1 = b.unbind(-1)
    width = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp(min=0)
    height = (ay1.minimum(by1) - ay0.maximum(by0)).clamp(min=0)
    overlap = width * height
    return overlap, (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - overlap + _TINY


def iou(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(a, b)
    return overlap / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(a, b)
    width, height = (a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])).unbind(-1)
    hull = width * height + _TINY
    return overlap / union - (hull - union) / hull
