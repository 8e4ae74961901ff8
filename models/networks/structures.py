"""What a detector takes and gives. Boxes are (cx, cy, w, h), normalised to the input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uavkernels.models.networks.transfers import upload


class Target(NamedTuple):
    """Holds one image's true objects, for training.

    Attributes:
        labels: Each object's class index, as integers of shape (N,).
        boxes: Each object's (cx, cy, w, h), of shape (N, 4), as shares of the image's sides.
    """

    labels: Tensor
    boxes: Tensor


class Objects(NamedTuple):
    """The true objects of a whole batch, image after image."""

    labels: Tensor
    boxes: Tensor
    image: Tensor  # Of each object.
    counts: list[int]  # For each image.


def join_targets(targets: Sequence[Target]) -> Objects:
    labels, boxes = map(torch.cat, zip(*targets, strict=True))
    counts = [len(own) for own, _ in targets]
    (image,) = upload([np.arange(len(counts)).repeat(counts)], labels.device)
    return Objects(labels, boxes, image, counts)


class Predictions(NamedTuple):
    """Holds what a network found: one guess for each of its Q queries.

    Args:
        logits: The class scores before a sigmoid, of shape (B, Q, classes).
        boxes: Each query's (cx, cy, w, h), of shape (B, Q, 4), as shares of the image's sides.
    """

    # Inside the decoder and the losses, both have one more leading dimension for the heads.
    logits: Tensor
    boxes: Tensor


class Matches(NamedTuple):
    """Pairs of a query and an object, as equally long arrays of indices."""

    head: np.ndarray
    image: np.ndarray
    query: np.ndarray
    target: np.ndarray  # Among the objects of the whole batch.
