"""What a detector takes and gives. Boxes are (cx, cy, w, h), normalised to the input."""

from typing import NamedTuple

from torch import Tensor


class Target(NamedTuple):
    """Holds one image's true objects, for training.

    Attributes:
        labels: Each object's class index, as integers of shape (N,).
        boxes: Each object's (cx, cy, w, h), of shape (N, 4), as shares of the image's sides.
    """

    labels: Tensor
    boxes: Tensor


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
    """Pairs of a query and an object, as equally long index tensors."""

    head: Tensor
    image: Tensor
    query: Tensor
    target: Tensor  # Among the objects of the whole batch.
