"""Allocates the attention core's outputs, on every back end and as its fakes."""

import torch
from torch import Tensor


def empty_outputs(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Allocate the result, and two numbers a query from which the backward redoes its softmax."""
    softmax = query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), softmax


def empty_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (query, key, value)]
