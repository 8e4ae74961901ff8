"""How a decoder's numbers stand for boxes: as shares of the input, or in pixels."""

import torch
from torch import Tensor

from uavkernels.models.networks.boxes import to_logits
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.ops.constants import constant

Shapes = list[tuple[int, int]]

FINEST_STRIDE = 8
ANCHOR_SHARE = 0.05  # Of the input's side, on the finest map.
ANCHOR_TOKENS = 2  # The side of a local network's anchors, in tokens of their own map.
MIDDLE_SIDE = 32  # In pixels. A local network's position code is 0 for such a box.


def make_anchors(
    shapes: Shapes, device: torch.device, dtype: torch.dtype, local: bool = False
) -> Tensor:
    """Return a box on every token, of shape (S, 4). Each level's boxes are twice as large."""
    anchors = []
    for level, (height, width) in enumerate(shapes):
        axes = [(torch.arange(n, device=device, dtype=dtype) + 0.5) / n for n in (height, width)]
        y, x = torch.meshgrid(*axes, indexing="ij")
        if local:
            sides = [torch.full_like(x, ANCHOR_TOKENS) / n for n in (width, height)]
        else:
            sides = [torch.full_like(x, ANCHOR_SHARE * 2**level)] * 2
        anchors.append(torch.stack([x, y, *sides], dim=-1).flatten(0, 1))
    return torch.cat(anchors)


def move_in_proportion(boxes: Tensor, change: Tensor) -> Tensor:
    """Shift boxes by shares of their own sides, and scale them by a factor between 0 and 4."""
    centres, sides = boxes.chunk(2, dim=-1)
    shift, growth = change.to(boxes.dtype).chunk(2, dim=-1)
    root = 2 * growth.sigmoid()
    return torch.cat([centres + shift * sides / 2, sides * root * root], dim=-1)


def move_boxes(boxes: Tensor, change: Tensor, config: DetectorConfig) -> Tensor:
    """Return the boxes (..., 4) after the change that a box head asks for."""
    if config.local:
        return move_in_proportion(boxes, change)
    return (change + to_logits(boxes)).sigmoid()


def position_code(boxes: Tensor, shapes: Shapes, config: DetectorConfig) -> Tensor:
    """Return what a query is told of its box. In a local network, that is only its pixel size."""
    if not config.local:
        return boxes
    height, width = shapes[0]
    sides = boxes[..., 2:].clamp(min=0) * constant((width, height), boxes.dtype, boxes.device)
    middle = MIDDLE_SIDE / FINEST_STRIDE
    return (sides - middle) / (sides + middle)
