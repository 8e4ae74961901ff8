"""The attention core on a GPU."""

import math
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.attention.outputs import empty_gradients, empty_outputs
from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)


def route(backend: str, query: Tensor, key: Tensor, value: Tensor, scale: float) -> str:
    return f"heads of {query.shape[3]} and {value.shape[3]}"


def probe(draw: Draw, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Any, ...]:
    sizes = zip((query, key, value), (35, 70, 70), strict=True)
    return *(draw(t, 1, tokens, 2, t.shape[3]) for t, tokens in sizes), query.shape[3] ** -0.5


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    return [(*[data(2, 400, 8, width)] * 3, 1.0) for width in (9, 32, 128, 416)]


def statistics(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Return the two numbers from which the backward pass redoes each query's softmax.

    They are what to subtract from its scores in base 2, and what to multiply by after that. The
    memory is ordered by head, then by query.
    """
    scores = torch.einsum("bnhd,bmhd->bhnm", scale * query.float(), key.float()).float()
    peak = scores.logsumexp(-1) / math.log(2)
    return torch.stack([peak, torch.ones_like(peak)], dim=-1).view(*query.shape[:3], 2)


def forward(
    backend: str, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = empty_outputs(query, key, value, scale)
    load("attention", backend).attend(query, key, value, scale, *outputs)
    return outputs


def backward(
    backend: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    out: Tensor,
    softmax: Tensor,
) -> list[Tensor]:
    grads = empty_gradients(grad, query, key, value)
    load("attention", backend).differentiate(grad, query, key, value, scale, out, softmax, grads)
    return grads
