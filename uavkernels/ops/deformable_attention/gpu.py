"""`multi_scale_deformable_attention` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import sampling
from uavkernels.ops.constants import constant
from uavkernels.ops.deformable_attention.levels import triples
from uavkernels.ops.gpu.matrices import token_matrix
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton", "cuda")
route = sampling.route


def probes(draw: Draw, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    # Odd multiples of 1/64 are never a pixel's centre on these maps, where the derivative jumps.
    locations = ((16 * draw(2, 5, 2, 12, 2)).round() + 16.5) / 32
    levels = [4, 8, 4, 2, 4, 8]
    return [(draw(2, 40, 2, 32).to(dtype), locations, draw(2, 5, 2, 12), levels)]


def _samples(
    value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> sampling.Samples:
    by_point: list[tuple[int, int, int]] = []
    first = 0
    for height, width, points in triples(levels):
        by_point += [(first, height, width)] * points
        first += height * width
    return sampling.Samples(
        token_matrix(value),
        token_matrix(locations, torch.float32),
        token_matrix(weights),
        constant(tuple(by_point), torch.int32, value.device),
        batch=len(value),
        heads=value.shape[2],
        relative=False,
    )


def forward(
    backend: str, value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> Tensor:
    out = sampling.forward(backend, _samples(value, locations, weights, levels))
    return out.view(*weights.shape[:2], -1)


def backward(
    backend: str, grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> list[Tensor]:
    samples = _samples(value, locations, weights, levels)
    grads = sampling.backward(backend, samples, token_matrix(grad))
    pairs = zip(grads, (value, locations, weights), strict=True)
    return [gradient.view(like.shape).to(like.dtype) for gradient, like in pairs]
