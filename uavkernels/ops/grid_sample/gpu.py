"""`deformable_grid_sample` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import sampling
from uavkernels.ops.constants import cached_constant
from uavkernels.ops.gpu.matrices import as_map, pixel_matrix
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton", "cuda")


def route(backend: str, x: Tensor, offsets: Tensor, *_: Any) -> str:
    return sampling.route(2 * x.shape[1] // offsets.shape[1], 1)


def probe(
    draw: Draw, x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None
) -> tuple[Any, ...]:
    channels = 4 * x.shape[1] // offsets.shape[1]
    # Odd eighths are never a whole pixel, where the derivative jumps.
    moves = (8 * draw(offsets, 2, 4, 5, 7)).round() / 4 + 1 / 8
    gate = None if gate is None else draw(gate, 2, 1, 5, 7)
    add_to = None if add_to is None else draw(add_to, 2, channels, 5, 7)
    return draw(x, 2, channels, 5, 7), moves, gate, add_to


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    maps = data(2, 256, 80, 80), data(2, 6, 80, 80)
    return [(x, exact(2, 4, 80, 80), data(2, 1, 80, 80), x) for x in maps]


def _samples(x: Tensor, offsets: Tensor, gate: Tensor | None) -> sampling.Samples:
    return sampling.Samples(
        pixel_matrix(x),
        pixel_matrix(offsets, torch.float32),
        None if gate is None else pixel_matrix(gate),
        cached_constant(((0, *x.shape[2:]),), torch.int32, x.device),
        batch=len(x),
        heads=offsets.shape[1] // 2,
        relative=True,
    )


def forward(
    backend: str, x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: Tensor | None
) -> Tensor:
    addend = None if add_to is None else pixel_matrix(add_to, x.dtype)
    return as_map(sampling.forward(backend, _samples(x, offsets, gate), addend), x)


def backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    offsets: Tensor,
    gate: Tensor | None,
    add_to: Tensor | None,
) -> list[Tensor]:
    by_x, by_offsets, by_gate = sampling.backward(
        backend, _samples(x, offsets, gate), pixel_matrix(grad)
    )
    grads = [as_map(by_x, x), as_map(by_offsets, offsets)]
    return grads if gate is None else [*grads, as_map(by_gate.sum(1), gate)]
