"""The attention core on a GPU."""

import importlib
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.attention.outputs import empty_gradients, empty_outputs
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)
# By the size of an element. Wider heads are taken in chunks of this width.
WIDEST_WHOLE_HEAD = {2: 128, 4: 64}


def _kernels() -> Any:
    return importlib.import_module("uavkernels.ops.attention.triton")


def route(backend: str, query: Tensor, key: Tensor, value: Tensor, scale: float) -> str:
    widest = max(query.shape[3], value.shape[3])
    return "chunked" if widest > WIDEST_WHOLE_HEAD[query.itemsize] else "whole-head"


def probes(draw: Draw, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    return [
        (*(draw(2, tokens, heads, width).to(dtype) for tokens in (19, 70, 70)), width**-0.5)
        for heads, width in ((2, 9), (1, 136))
    ]


def forward(
    backend: str, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = empty_outputs(query, key, value, scale)
    _kernels().attend(query, key, value, scale, *outputs)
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
    _kernels().differentiate(grad, query, key, value, scale, out, softmax, grads)
    return grads
