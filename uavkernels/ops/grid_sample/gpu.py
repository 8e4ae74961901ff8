"""`deformable_grid_sample` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import sampling
from uavkernels.ops.constants import constant
from uavkernels.ops.gpu.matrices import as_map, pixel_matrix
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton", "cuda")
route = sampling.route


def probes(draw: Draw, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    x, add_to, gate = (draw(2, channels, 5, 7).to(dtype) for channels in (64, 64, 1))
    # Never at a whole pixel, where the derivative jumps.
    offsets = (2 * draw(2, 4, 5, 7)).round() + 0.1 + 0.8 * draw(2, 4, 5, 7).sigmoid()
    return [(x, offsets, gate, add_to)]


def _samples(x: Tensor, offsets: Tensor, gate: Tensor | None) -> sampling.Samples:
    return sampling.Samples(
        pixel_matrix(x),
        pixel_matrix(offsets, torch.float32),
        None if gate is None else pixel_matrix(gate),
        constant(((0, *x.shape[2:]),), torch.int32, x.device),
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
    backend: str, grad: Tensor, x: Tensor, offsets: Tensor, gate: Tensor | None, add_to: None
) -> list[Tensor]:
    by_x, by_offsets, by_gate = sampling.backward(
        backend, _samples(x, offsets, gate), pixel_matrix(grad)
    )
    grads = [as_map(by_x, x), as_map(by_offsets, offsets)]
    return grads if gate is None else [*grads, as_map(by_gate.sum(1), gate)]
