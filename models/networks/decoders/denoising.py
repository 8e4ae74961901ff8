"""Contrastive denoising: noisy copies of the true boxes, as extra training queries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.models.networks.boxes import to_centres, to_corners
from uavkernels.models.networks.config import DetectorConfig
from uavkernels.models.networks.structures import Matches, Objects
from uavkernels.models.networks.transfers import upload

RELABEL_PROBABILITY = 0.25


class NoisyQueries(NamedTuple):
    """Each group holds a positive query for every object, then a negative one."""

    labels: Tensor  # (B, N); num_classes marks padding.
    boxes: Tensor  # (B, N, 4)
    group: Tensor  # (N,), counted from 1.

    def visibility(self, ordinary_queries: int) -> Tensor:
        """Return who may attend to whom. A group gives the answers away, so only it sees itself."""
        group = F.pad(self.group, (0, ordinary_queries))
        return (group[:, None] == group) | (group == 0)

    def after_blanks(self, count: int) -> "NoisyQueries":
        """Return these queries behind `count` more, which they cannot see."""
        return NoisyQueries(
            F.pad(self.labels, (count, 0)),
            F.pad(self.boxes, (0, 0, count, 0)),
            F.pad(self.group, (count, 0), value=-1),
        )


class Denoising(NamedTuple):
    queries: NoisyQueries
    positives: Matches  # For one head.


def make_denoising(objects: Objects, config: DetectorConfig) -> Denoising | None:
    if config.denoising_queries == 0 or len(objects.labels) == 0:
        return None
    chosen = _choose_objects(objects.counts, config.num_queries)
    slots = chosen.shape[1]
    groups = max(1, config.denoising_queries // slots)
    chosen = np.tile(chosen, 2 * groups)
    places = np.arange(chosen.shape[1])
    is_negative = places // slots % 2 == 1
    image, query = np.nonzero((chosen >= 0) & ~is_negative)
    index, present, negative, group = upload(
        [chosen, chosen >= 0, is_negative, 1 + places // (2 * slots)], objects.labels.device
    )

    relabel = torch.rand(index.shape, device=index.device) < RELABEL_PROBABILITY
    labels = torch.randint_like(index, config.num_classes).where(relabel, objects.labels[index])

    # Corners move by 0 to 1 half-sides for positives, and by 1 to 2 for negatives.
    boxes = objects.boxes[index] * present[..., None]
    half_direction = torch.randint_like(boxes, 2) - 0.5
    distance = torch.rand_like(boxes) + negative[:, None]
    corners = to_corners(boxes) + half_direction * distance * boxes[..., 2:].repeat(1, 1, 2)
    labels = labels.where(present, config.num_classes)
    return Denoising(
        NoisyQueries(labels, to_centres(corners.clamp(0, 1)), group),
        Matches(np.zeros_like(image), image, query, chosen[image, query]),
    )


def _choose_objects(counts: Sequence[int], limit: int) -> np.ndarray:
    """Return each image's objects as indices (B, slots) into the batch's, padded with -1.

    A crowded image gives a random `limit` of its objects, which bounds attention's memory.
    """
    chosen, first = np.full((len(counts), min(max(counts), limit)), -1), 0
    for row, count in zip(chosen, counts, strict=True):
        own = torch.randperm(count)[:limit].numpy() if count > limit else np.arange(count)
        row[: len(own)] = first + own
        first += count
    return chosen
