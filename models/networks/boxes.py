"""Box arithmetic that broadcasts over leading dimensions. Corners are (x0, y0, x1, y1)."""

import torch
from torch import Tensor

_TINY = 1e-12  # Far below the area of one pixel of any input, in normalised units.


def to_corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes.chunk(2, dim=-1)
    return torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], dim=-1)


def to_centres(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def to_logits(boxes: Tensor) -> Tensor:
    return torch.logit(boxes, eps=1e-5)


def _area(sides: Tensor) -> Tensor:
    width, height = sides.unbind(-1)
    return width * height


def _overlap_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (a_low, a_high), (b_low, b_high) = a.chunk(2, dim=-1), b.chunk(2, dim=-1)
    overlap = _area((a_high.minimum(b_high) - a_low.maximum(b_low)).relu())
    return overlap, _area(a_high - a_low) + _area(b_high - b_low) - overlap + _TINY


def iou(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(a, b)
    return overlap / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(a, b)
    (a_low, a_high), (b_low, b_high) = a.chunk(2, dim=-1), b.chunk(2, dim=-1)
    hull = _area(a_high.maximum(b_high) - a_low.minimum(b_low)) + _TINY
    return overlap / union + union / hull - 1
