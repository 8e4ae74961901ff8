"""Contrastive denoising: noisy copies of the true boxes, as extra training queries."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uavkernels.models.networks.boxes import to_centres, to_corners
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.structures import Matches, Target

RELABEL_PROBABILITY = 0.25


class Denoising(NamedTuple):
    """Each group holds a positive query for every object, then a negative one."""

    labels: Tensor  # (B, N); num_classes marks padding.
    boxes: Tensor  # (B, N, 4)
    groups: int
    positives: Matches  # For one head.

    def visibility(self, ordinary_queries: int) -> Tensor:
        """Return who may attend to whom. A group gives the answers away, so only it sees itself."""
        device, count = self.labels.device, self.labels.shape[1]
        group = torch.arange(count, device=device) // (count // self.groups)
        group = torch.cat([group, group.new_full((ordinary_queries,), -1)])
        return (group[:, None] == group) | (group == -1)


def make_denoising(targets: Sequence[Target], config: DetectorConfig) -> Denoising | None:
    if config.denoising_queries == 0 or not any(len(target.labels) for target in targets):
        return None
    all_labels = torch.cat([target.labels for target in targets])
    all_boxes = torch.cat([target.boxes for target in targets])
    objects = _choose_objects(targets, config.num_queries).to(all_labels.device)
    slots = objects.shape[1]
    groups = max(1, config.denoising_queries // slots)
    objects = objects.repeat(1, 2 * groups)
    present = objects >= 0
    negative = torch.arange(objects.shape[1], device=objects.device) // slots % 2 == 1

    relabel = torch.rand(objects.shape, device=objects.device) < RELABEL_PROBABILITY
    labels = torch.randint_like(objects, config.num_classes).where(relabel, all_labels[objects])

    # Corners move by 0 to 1 half-sides for positives, and by 1 to 2 for negatives.
    boxes = all_boxes[objects] * present[..., None]
    direction = 2 * torch.randint_like(boxes, 2) - 1
    distance = torch.rand_like(boxes) + negative[:, None]
    corners = to_corners(boxes) + direction * distance * boxes[..., 2:].repeat(1, 1, 2) / 2

    image, query = (present & ~negative).nonzero(as_tuple=True)
    return Denoising(
        labels.where(present, config.num_classes),
        to_centres(corners.clamp(0, 1)),
        groups,
        Matches(torch.zeros_like(image), image, query, objects[image, query]),
    )


def _choose_objects(targets: Sequence[Target], limit: int) -> Tensor:
    """Return each image's objects as indices (B, slots) into the batch's, padded with -1.

    A crowded image gives a random `limit` of its objects, which bounds attention's memory.
    """
    rows, first = [], 0
    for target in targets:
        count = len(target.labels)
        rows.append(
            first + (torch.randperm(count)[:limit] if count > limit else torch.arange(count))
        )
        first += count
    return pad_sequence(rows, batch_first=True, padding_value=-1)
