"""The depthwise stencil in Triton.

A tile is some rows by some channels. A program keeps one tile for each column of a strip in
registers, so every pixel that it loads serves all the taps of a segment.
"""

import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.depthwise.taps import Segments
from uavkernels.ops.gpu.matrices import ceil_div, wide_or_single
from uavkernels.ops.gpu.triton_launch import Tiles, aligned, kernel, launch

_CONVOLVE_TILES = [
    {"ROWS": 16, "CHANNELS": 32, "STRIP": 8, "num_warps": 4},
    {"ROWS": 8, "CHANNELS": 64, "STRIP": 10, "num_warps": 4},
    {"ROWS": 16, "CHANNELS": 16, "STRIP": 8, "num_warps": 4},
]
_SUM_TILES = [
    {"ROWS": 16, "CHANNELS": 32, "STRIP": 8, "num_warps": 4, "maxnreg": 168},
    {"ROWS": 8, "CHANNELS": 64, "STRIP": 10, "num_warps": 4},
    {"ROWS": 16, "CHANNELS": 16, "STRIP": 8, "num_warps": 4},
]


@triton.jit
def _strip_count(width: tl.tensor, step: tl.tensor, STRIP: tl.constexpr) -> tl.tensor:
    return tl.cdiv(width, step * STRIP) * tl.minimum(step, width)


@triton.jit
def _strip_start(strip: tl.tensor, step: tl.tensor, STRIP: tl.constexpr) -> tl.tensor:
    """Return a strip's first column. Its columns are `step` apart, so `step` strips interleave."""
    return strip // step * (step * STRIP) + strip % step


@triton.jit
def _load_column(
    rows: tl.tensor, stride: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    inside = (column >= 0) & (column < width)
    return tl.load(rows + column.to(tl.int64) * stride, mask & inside, 0).to(tl.float32)


@kernel
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    rows: int,
    height: int,
    width: int,
    channels: int,
    segments: int,
    step: int,
    LENGTH: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    channels, x_stride = aligned(channels, VECTOR), aligned(x_stride, VECTOR)
    blocks, strips = tl.cdiv(channels, CHANNELS), _strip_count(width, step, STRIP)
    program = tl.program_id(0)
    row = program // blocks // strips * ROWS + tl.arange(0, ROWS)[:, None]
    first = _strip_start(program // blocks % strips, step, STRIP)
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    present = (row < rows) & (channel < channels)
    y = row % height

    # Loading weights as whole tiles gives them the pixels' layout in registers.
    weights += tl.broadcast_to(channel, (ROWS, CHANNELS))
    bias = tl.load(weights + tl.cast(segments, tl.int64) * LENGTH * channels, present, 0)
    sums: tl.tuple = ()
    for _ in tl.static_range(STRIP):
        sums += (bias,)
    for segment in range(segments):
        down, across = tl.load(starts + 2 * segment), tl.load(starts + 2 * segment + 1)
        source = x + (row + down).to(tl.int64) * width * x_stride + channel
        inside = present & (y + down >= 0) & (y + down < height)
        pixels: tl.tuple = ()
        for i in tl.static_range(STRIP + LENGTH - 1):
            pixels += (_load_column(source, x_stride, inside, first + across + i * step, width),)
        for tap in tl.static_range(LENGTH):
            weight = tl.load(weights, present, 0)
            weights += channels
            updated: tl.tuple = ()
            for i in tl.static_range(STRIP):
                updated += (sums[i] + weight * pixels[i + tap],)
            sums = updated

    out += row.to(tl.int64) * width * channels + channel
    for i in tl.static_range(STRIP):
        column = first + i * step
        tl.store(out + column.to(tl.int64) * channels, sums[i], present & (column < width))


@kernel
def _sum_taps(
    x: tl.tensor,
    grad: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    parts: int,
    rows: int,
    height: int,
    width: int,
    channels: int,
    segments: int,
    step: int,
    LENGTH: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    channels = aligned(channels, VECTOR)
    x_stride, grad_stride = aligned(x_stride, VECTOR), aligned(grad_stride, VECTOR)
    blocks, strips = tl.cdiv(channels, CHANNELS), _strip_count(width, step, STRIP)
    program = tl.program_id(0)
    segment, part = program // blocks % segments, program // blocks // segments
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    down, across = tl.load(starts + 2 * segment), tl.load(starts + 2 * segment + 1)

    bias_sum = tl.zeros((ROWS, CHANNELS), tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(LENGTH):
        sums += (bias_sum,)
    for tile in range(part, tl.cdiv(rows, ROWS) * strips, parts):
        row = tile // strips * ROWS + tl.arange(0, ROWS)[:, None]
        first = _strip_start(tile % strips, step, STRIP)
        present, y = (row < rows) & (channel < channels), row % height + down
        source = x + (row + down).to(tl.int64) * width * x_stride + channel
        upstream = grad + row.to(tl.int64) * width * grad_stride + channel
        inside = present & (y >= 0) & (y < height)
        pixels: tl.tuple = ()
        for i in tl.static_range(STRIP + LENGTH - 1):
            pixels += (_load_column(source, x_stride, inside, first + across + i * step, width),)
        for i in tl.static_range(STRIP):
            gradient = _load_column(upstream, grad_stride, present, first + i * step, width)
            bias_sum += gradient
            updated: tl.tuple = ()
            for tap in tl.static_range(LENGTH):
                updated += (sums[tap] + gradient * pixels[i + tap],)
            sums = updated

    slots = tl.cast(segments, tl.int64) * LENGTH
    out += part * (slots + 1) * channels + channel
    for tap in tl.static_range(LENGTH):
        slot = segment.to(tl.int64) * LENGTH + tap
        tl.store(out + slot * channels, tl.sum(sums[tap], 0)[None, :], channel < channels)
    if segment == 0:
        tl.store(out + slots * channels, tl.sum(bias_sum, 0)[None, :], channel < channels)


def convolve(
    x: Tensor, weights: Tensor, out: Tensor, segments: Segments, height: int, width: int
) -> None:
    rows, channels, step = len(x) // width, x.shape[1], segments.step

    def programs(tiles: Tiles) -> int:
        strips = ceil_div(width, step * tiles["STRIP"]) * min(step, width)
        return ceil_div(rows, tiles["ROWS"]) * strips * ceil_div(channels, tiles["CHANNELS"])

    launch(
        _convolve,
        _CONVOLVE_TILES,
        programs,
        *(x, weights, segments.starts(x.device), out, x.stride(0)),
        *(rows, height, width, channels, segments.count, step),
        LENGTH=segments.length,
        VECTOR=wide_or_single(channels, x),
    )


def sum_taps(
    x: Tensor, grad: Tensor, sums: Tensor, segments: Segments, height: int, width: int
) -> None:
    parts, _, channels = sums.shape
    launch(
        _sum_taps,
        _SUM_TILES,
        lambda tiles: parts * segments.count * ceil_div(channels, tiles["CHANNELS"]),
        *(x, grad, segments.starts(x.device), sums, x.stride(0), grad.stride(0), parts),
        *(len(x) // width, height, width, channels, segments.count, segments.step),
        LENGTH=segments.length,
        VECTOR=wide_or_single(channels, x, grad),
    )
