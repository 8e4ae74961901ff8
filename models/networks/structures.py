"""What a detector takes and gives. Boxes are (cx, cy, w, h), normalised to the input."""

from typing import NamedTuple

from torch import Tensor


class Target(NamedTuple):
    """One image's objects."""

    labels: Tensor  # (N,) class indices
    boxes: Tensor  # (N, 4)


class Predictions(NamedTuple):
    logits: Tensor  # (..., B, Q, classes)
    boxes: Tensor  # (..., B, Q, 4)


class Matches(NamedTuple):
    """Pairs of a query and an object, as equally long index tensors."""

    head: Tensor
    image: Tensor
    query: Tensor
    target: Tensor  # Among the objects of the whole batch.
