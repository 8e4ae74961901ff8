"""Calls the stencils of csrc/cuda/depthwise.cu."""

from torch import Tensor

from uavkernels.ops.depthwise.taps import Segments
from uavkernels.ops.gpu.cuda_launch import launch
from uavkernels.ops.gpu.matrices import wide_or_single


def _stencil(x: Tensor, segments: Segments, height: int, width: int) -> tuple[int, ...]:
    pixels, channels = x.shape
    return pixels // width, height, width, channels, segments.count, segments.length, segments.step


def convolve(
    x: Tensor, weights: Tensor, out: Tensor, segments: Segments, height: int, width: int
) -> None:
    starts, stencil = segments.starts(x.device), _stencil(x, segments, height, width)
    launch("convolve", wide_or_single(x.shape[1], x), x, weights, starts, out, stencil)


def sum_taps(
    x: Tensor, grad: Tensor, sums: Tensor, segments: Segments, height: int, width: int
) -> None:
    starts, stencil = segments.starts(x.device), _stencil(x, segments, height, width)
    vector = wide_or_single(x.shape[1], x, grad)
    launch("sum_taps", vector, x, grad, starts, sums, len(sums), stencil)
