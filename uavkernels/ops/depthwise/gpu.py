"""The depthwise op on a GPU: as a stencil, or for a large kernel in Triton, on tensor cores."""

import functools
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.depthwise.taps import Branches, Segments, as_segments, reach
from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.matrices import alignment, as_map, ceil_div, pixel_matrix, probe_channels
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton", "cuda")

# Float32 costs the tensor cores six times as much as half precision.
_LEAST_BANDED_TAPS = {torch.float32: 441, torch.float16: 121, torch.bfloat16: 121}
# The weights' gradient is summed in parts: enough to fill a GPU, and each of some size.
_PROGRAMS_WANTED, _LEAST_PIXELS_IN_A_PART = 2048, 256


@functools.cache
def _is_banded(backend: str, branches: Branches, dtype: torch.dtype) -> bool:
    taps, (down, across) = len(set(branches.taps())), reach(branches)
    is_dense = 2 * taps >= (2 * down + 1) * (2 * across + 1)
    return backend == "triton" and taps >= _LEAST_BANDED_TAPS[dtype] and is_dense


def route(
    backend: str,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
) -> str:
    branches = Branches.of(dilations, identity, parameters)
    if not direct_sums and _is_banded(backend, branches, x.dtype):
        layout, run = ("channels-last", 1) if x.stride(1) == 1 else ("contiguous", 3)
        banded = f"banded to {reach(branches)[1]} columns away{', plus x' if identity else ''}"
        return f"{banded}, {layout}, {alignment(x.shape[run])}"
    return f"{as_segments(branches).length}-tap stencil, {alignment(x.shape[1])}"


def probe(
    draw: Draw,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
) -> tuple[Any, ...]:
    channels = probe_channels(x.shape[1])
    small = draw(x, 2, channels, 9, 19 if x.shape[3] % 8 else 24)
    # Further taps are off this map either way, and torch's convolution takes no huge dilation.
    dilations = [min(dilation, 24) for dilation in dilations]
    parameters = [draw(like, channels, *like.shape[1:]) for like in parameters]
    layout = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return small.to(memory_format=layout), dilations, identity, direct_sums, parameters


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    def example(x: Tensor, side: int) -> tuple[Any, ...]:
        return x, [1], True, False, [exact(x.shape[1], 1, side, side), exact(x.shape[1])]

    aligned = data(2, 96, 80, 80, memory_format=torch.channels_last)
    calls = [example(aligned, side) for side in (1, 3, 5, 7, 13, 31)]
    return calls + [example(data(2, 3, 80, 80), side) for side in (7, 31)]


def forward(
    backend: str,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
) -> Tensor:
    branches = Branches.of(dilations, identity, parameters)
    if not direct_sums and _is_banded(backend, branches, x.dtype):
        return load("depthwise", "triton_banded").forward(x, branches, parameters)
    segments = as_segments(branches)
    return _convolve(backend, pixel_matrix(x), segments, segments.merge(parameters, 0), x)


def backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    dilations: list[int],
    identity: bool,
    direct_sums: bool,
    parameters: list[Tensor],
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    branches = Branches.of(dilations, identity, parameters)
    if not direct_sums and _is_banded(backend, branches, x.dtype):
        banded = load("depthwise", "triton_banded")
        return banded.backward(grad, x, branches, parameters, for_input, for_parameters)
    segments, grad = as_segments(branches), pixel_matrix(grad)
    grads = [x.new_empty(0)]
    if for_input:
        weights = segments.merge(parameters, 0, mirrored=True)
        grads = [_convolve(backend, grad, segments, weights, x)]
    if for_parameters:
        grads += segments.split(_tap_sums(backend, grad, segments, x).T, parameters)
    return grads


def _convolve(
    backend: str, pixels: Tensor, segments: Segments, weights: Tensor, like: Tensor
) -> Tensor:
    out = pixels.new_empty(pixels.shape)
    load("depthwise", backend).convolve(pixels, weights, out, segments, *like.shape[2:])
    return as_map(out, like)


def _tap_sums(backend: str, grad: Tensor, segments: Segments, x: Tensor) -> Tensor:
    pixels, channels = grad.shape
    parts = min(
        ceil_div(pixels, _LEAST_PIXELS_IN_A_PART),
        ceil_div(_PROGRAMS_WANTED, segments.count * ceil_div(channels, 32)),
    )
    sums = grad.new_empty(parts, len(segments.slots) + 1, channels, dtype=torch.float32)
    load("depthwise", backend).sum_taps(pixel_matrix(x), grad, sums, segments, *x.shape[2:])
    return sums.sum(0)
