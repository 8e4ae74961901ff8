"""`F.interpolate` and its gradient, which PyTorch computes slowly on a CPU.

Along each axis it is a product with a banded matrix, and its gradient one with the transpose. That
matrix is read off `F.interpolate` itself, so the two cannot differ in where they sample.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.buffers import channels_last, view
from uavkernels.ops.library import as_op
from uavkernels.ops.training.shared import refuse_second_derivative

LONGEST_SIDE = 2048  # Finding a matrix takes memory by the square of the side.


def interpolate(
    x: Tensor, size: tuple[int, int], mode: str, align_corners: bool | None, antialias: bool
) -> Tensor:
    """Return `F.interpolate` as a channels-last map. No side may be over `LONGEST_SIDE`."""
    return _Interpolate.apply(x, size, (mode, align_corners, antialias))


@functools.lru_cache(maxsize=256)
def _band(
    inputs: int, outputs: int, method: tuple[str, bool | None, bool], is_gradient: bool
) -> tuple[list[int], Tensor]:
    """Return each output's first input, and its weights (1, 1, outputs, taps) from there on."""
    mode, align_corners, antialias = method
    before, after = (outputs, inputs) if is_gradient else (inputs, outputs)
    identity = torch.eye(before, dtype=torch.float32, device="cpu")[None, None]
    matrix = F.interpolate(
        identity, (after, before), mode=mode, align_corners=align_corners, antialias=antialias
    )[0, 0]
    matrix = matrix.T if is_gradient else matrix
    places = torch.arange(inputs, device="cpu")
    firsts = places.where(matrix != 0, inputs).amin(1)
    taps = int((places.where(matrix != 0, 0).amax(1) - firsts).max()) + 1
    firsts = firsts.clamp(max=inputs - taps)
    return firsts.tolist(), matrix.gather(1, firsts[:, None] + places[:taps])[None, None]


def _resize(
    x: Tensor,
    size: list[int],
    mode: str,
    align_corners: bool | None,
    antialias: bool,
    is_gradient: bool,
) -> Tensor:
    x, method = channels_last(x), (mode, align_corners, antialias)
    first_rows, row_weights = _band(x.shape[2], size[0], method, is_gradient)
    first_columns, column_weights = _band(x.shape[3], size[1], method, is_gradient)
    shape = *x.shape[:2], *size
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    extension.kernels.separable_resize(
        *(view(x), first_rows, view(row_weights), first_columns, view(column_weights)),
        *(view(out), torch.get_num_threads()),
    )
    return out


_resize_op = as_op("trained_interpolate", _resize)


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, size: tuple[int, int], method: tuple[str, bool | None, bool]
    ) -> Tensor:
        ctx.size, ctx.method = x.shape[2:], method
        return _resize_op(x, size, *method, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return _resize_op(grad, ctx.size, *ctx.method, True), None, None
