"""From a model's queries to the detections in each of its inputs."""

import torch
from torch import Tensor

from uavkernels.data.dataset import Found
from uavkernels.models.boxes import iou, to_corners
from uavkernels.models.structures import Predictions


def select_detections(
    predictions: Predictions, size: tuple[int, int], threshold: float, duplicate_iou: float | None
) -> list[Found]:
    """One detection at most for each query, of its best class, in the input's pixels."""
    scores, labels = predictions.logits.float().sigmoid().max(-1)
    scores, order = scores.sort(descending=True)
    labels = labels.gather(1, order)
    corners = to_corners(predictions.boxes.take_along_dim(order[..., None], 1)).clamp(0, 1)
    keep = (scores >= threshold) & (corners[..., 2:] > corners[..., :2]).all(-1)
    if duplicate_iou is not None:
        keep &= _first_of_their_kind(corners, labels, duplicate_iou)
    corners = corners * corners.new_tensor([size[1], size[0]] * 2)
    arrays = (tensor.cpu().numpy() for tensor in (corners, scores, labels, keep))
    return [Found(*found).take(kept) for *found, kept in zip(*arrays, strict=True)]


def _first_of_their_kind(corners: Tensor, labels: Tensor, duplicate_iou: float) -> Tensor:
    """Greedy non-maximum suppression of boxes sorted by falling score, over a whole batch."""
    overlapping = iou(corners[:, :, None], corners[:, None]) > duplicate_iou
    suppresses = (overlapping & (labels[:, :, None] == labels[:, None])).triu(1)
    keep = torch.ones_like(labels, dtype=torch.bool)
    # Each round settles at least the next box, and its fixed point is the greedy result.
    while not torch.equal(keep, settled := ~(suppresses & keep[:, :, None]).any(1)):
        keep = settled
    return keep
