"""`multi_scale_deformable_attention` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import sampling
from uavkernels.ops.constants import cached_constant
from uavkernels.ops.deformable_attention.levels import triples
from uavkernels.ops.gpu.matrices import token_matrix
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton", "cuda")


def route(backend: str, value: Tensor, locations: Tensor, *_: Any) -> str:
    return sampling.route(value.shape[3], locations.shape[3])


def probe(
    draw: Draw, value: Tensor, locations: Tensor, weights: Tensor, levels: list[int]
) -> tuple[Any, ...]:
    points = weights.shape[3]
    # Odd multiples of 1/64 are never a pixel's centre on these maps, where the derivative jumps.
    places = ((12 * draw(locations, 2, 5, 2, points, 2)).round() + 16.5) / 32
    levels = [4, 8, points - points // 2, 2, 4, points // 2]
    return draw(value, 2, 40, 2, value.shape[3]), places, draw(weights, 2, 5, 2, points), levels


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    return [(data(2, 400, 8, 32), exact(2, 300, 8, 12, 2), exact(2, 300, 8, 12), [20, 20, 12])]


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
        cached_constant(tuple(by_point), torch.int32, value.device),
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
