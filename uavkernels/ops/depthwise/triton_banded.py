"""A large depthwise kernel as banded matrix products, on tensor cores.

Each channel is first copied to a zero-padded plane. A patch of 8 by 16 outputs is then one row of
a product: the pixels around the patch, times a matrix that holds the kernel once for each output.
Patches of several rows, not one, keep the loads to about 14 for each output of a 31x31 kernel.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from uavkernels.ops.buffers import empty_map
from uavkernels.ops.depthwise.taps import Branches, Rectangle, as_rectangle
from uavkernels.ops.gpu.matrices import ceil_div, check_rows, pixel_matrix, round_up, wide_or_single
from uavkernels.ops.gpu.precision import dot_precision
from uavkernels.ops.gpu.triton_launch import aligned, kernel, launch

PATCH_ROWS, PATCH_COLUMNS = tl.constexpr(8), tl.constexpr(16)
_PROGRAMS_WANTED = 512

_COPY_TILES = [{"POSITIONS": 128, "CHANNELS": 32, "num_warps": 4}]
_BAND_TILES = [{"DEPTH": 128, "num_warps": 4}]
# By the size of an element.
_PRODUCT_TILES = {
    2: [
        {"ROWS": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 3},
        {"ROWS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3},
        {"ROWS": 256, "DEPTH": 32, "num_warps": 8, "num_stages": 4},
    ],
    4: [
        {"ROWS": 32, "DEPTH": 16, "num_warps": 4, "num_stages": 2, "maxnreg": 255},
        {"ROWS": 128, "DEPTH": 16, "num_warps": 8, "num_stages": 3},
    ],
}


class Planes(NamedTuple):
    """(C, B, rows, pitch), with the map `top` rows down and `left` columns across."""

    data: Tensor
    top: int
    left: int

    @property
    def span(self) -> int:
        """Return how many columns a patch reads."""
        return PATCH_COLUMNS.value + 2 * self.left


@kernel
def _copy(
    image: tl.tensor,
    planes: tl.tensor,
    stride: tl.int64,
    batch: int,
    channels: int,
    height: int,
    width: int,
    top: int,
    left: int,
    pitch: int,
    area: int,
    TO_PLANES: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    area, pitch, left = aligned(area, 16), aligned(pitch, 16), aligned(left, 8)
    if CHANNELS_LAST:
        channels, stride = aligned(channels, VECTOR), aligned(stride, VECTOR)
    else:
        width = aligned(width, VECTOR)
    blocks, pieces, program = (
        tl.cdiv(channels, CHANNELS),
        tl.cdiv(area, POSITIONS),
        tl.program_id(0),
    )
    index = (program // blocks // pieces).to(tl.int64)
    position = program // blocks % pieces * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    y, x = position // pitch - top, position % pitch - left
    on_map = (channel < channels) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    in_plane = (channel < channels) & (position < area)
    if CHANNELS_LAST:
        image += ((index * height + y) * width + x) * stride + channel
    else:
        image += ((index * channels + channel) * height + y) * width + x
    planes += (channel.to(tl.int64) * batch + index) * area + position
    if TO_PLANES:
        tl.store(planes, tl.load(image, on_map, 0), in_plane)
    else:
        tl.store(image, tl.load(planes, in_plane), on_map)


@kernel
def _spread_bands(
    weights: tl.tensor,
    bands: tl.tensor,
    kernel_height: int,
    kernel_width: int,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """bands[c, b, y * SPAN + x] is the weight of a patch's pixel (y, x) in its output (0, b)."""
    depth = kernel_height * SPAN
    pieces = tl.cdiv(depth, DEPTH)
    channel = (tl.program_id(0) // pieces).to(tl.int64)
    pixel = tl.program_id(0) % pieces * DEPTH + tl.arange(0, DEPTH)[None, :]
    output = tl.arange(0, PATCH_COLUMNS)[:, None]
    tap = pixel % SPAN - output - (SPAN - PATCH_COLUMNS) // 2 + kernel_width // 2
    weights += channel * (kernel_height * kernel_width + 1) + pixel // SPAN * kernel_width + tap
    band = tl.load(weights, (pixel < depth) & (tap >= 0) & (tap < kernel_width), 0)
    tl.store(bands + (channel * PATCH_COLUMNS + output) * depth + pixel, band, pixel < depth)


@kernel
def _convolve(
    planes: tl.tensor,
    bands: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    batch: int,
    patches_down: int,
    patches_across: int,
    kernel_height: int,
    slots: int,
    IDENTITY: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    height, width = patches_down * PATCH_ROWS, patches_across * PATCH_COLUMNS
    plane_rows, pitch = height + kernel_height - 1, width + (SPAN - PATCH_COLUMNS)
    patches = batch * patches_down * patches_across
    pieces = tl.cdiv(patches, ROWS)
    channel = (tl.program_id(0) // pieces).to(tl.int64)
    patch = tl.program_id(0) % pieces * ROWS + tl.arange(0, ROWS)[:, None]
    present = patch < patches
    plane = channel * batch + patch // patches_across // patches_down
    y, x = (
        patch // patches_across % patches_down * PATCH_ROWS,
        patch % patches_across * PATCH_COLUMNS,
    )
    planes += (plane * plane_rows + y) * pitch + x

    output = tl.arange(0, PATCH_ROWS * PATCH_COLUMNS)[None, :]
    down, across = output // PATCH_COLUMNS, output % PATCH_COLUMNS
    band_depth, depth = kernel_height * SPAN, (kernel_height + PATCH_ROWS - 1) * SPAN
    bands += (channel * PATCH_COLUMNS + across) * band_depth
    total = tl.zeros((ROWS, PATCH_ROWS * PATCH_COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        pixel = start + tl.arange(0, DEPTH)
        offset = (pixel // SPAN * pitch + pixel % SPAN)[None, :]
        pixels = tl.load(planes + offset, present & (pixel < depth)[None, :], 0)
        lowered = pixel[:, None] - down * SPAN
        band = tl.load(bands + lowered, (lowered >= 0) & (lowered < band_depth), 0)
        total = tl.dot(pixels, band, total, input_precision=PRECISION)

    total += tl.load(weights + channel * (slots + 1) + slots)
    if IDENTITY:  # Not a tap of the bands, where rounding 1 + w would lose most of w.
        centre = (down + kernel_height // 2) * pitch + across + (SPAN - PATCH_COLUMNS) // 2
        total += tl.load(planes + centre, present, 0)
    tl.store(out + (plane * height + y + down) * width + x + across, total, present)


@kernel
def _correlate(
    planes: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    parts: int,
    batch: int,
    height: int,
    top: int,
    pitch: int,
    area: int,
    groups: int,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[c, part, j, x, i, b] sums pixel (8j + i, x) around each run of 16 outputs, times the
    gradient of that run's output b. The pixels move down by 8j and the gradients up by i."""
    pitch, area = aligned(pitch, 16), aligned(area, 16)
    pieces, program = tl.cdiv(groups * SPAN, ROWS), tl.program_id(0)
    part, channel = program // pieces % parts, (program // pieces // parts).to(tl.int64)
    pixel = program % pieces * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.arange(0, PATCH_ROWS * PATCH_COLUMNS)[None, :]
    pixel_offset = pixel // SPAN * (PATCH_ROWS * pitch) + pixel % SPAN
    output_offset = (top - output // PATCH_COLUMNS) * pitch + output % PATCH_COLUMNS
    output_offset += (SPAN - PATCH_COLUMNS) // 2

    # Runs go on through the padding, where the gradient is zero.
    steps = tl.cdiv((height + PATCH_ROWS - 1) * pitch, DEPTH * PATCH_COLUMNS)
    total = tl.zeros((ROWS, PATCH_ROWS * PATCH_COLUMNS), tl.float32)
    for step in range(part, batch * steps, parts):
        plane = (channel * batch + step // steps) * area
        run = (step % steps * DEPTH + tl.arange(0, DEPTH)) * PATCH_COLUMNS
        at = pixel_offset + run[None, :]
        pixels = tl.load(planes + plane + at, at < area, 0)
        at = run[:, None] + output_offset
        gradients = tl.load(grad + plane + at, (at >= 0) & (at < area), 0)
        total = tl.dot(pixels, gradients, total, input_precision=PRECISION)
    row = (channel * parts + part) * groups * SPAN + pixel
    tl.store(out + row * (PATCH_ROWS * PATCH_COLUMNS) + output, total, pixel < groups * SPAN)


def _copy_planes(image: Tensor, planes: Planes, to_planes: bool) -> None:
    batch, channels, height, width = image.shape
    channels_last = image.stride(1) == 1
    if channels_last:
        image = pixel_matrix(image)
        vector = wide_or_single(channels, image)
    else:
        image = image.contiguous()
        vector = wide_or_single(width, image)
    pitch, area = planes.data.shape[3], planes.data.stride(1)
    launch(
        _copy,
        _COPY_TILES,
        lambda t: batch * ceil_div(area, t["POSITIONS"]) * ceil_div(channels, t["CHANNELS"]),
        *(image, planes.data, image.stride(0), batch, channels, height, width),
        *(planes.top, planes.left, pitch, area),
        TO_PLANES=to_planes,
        CHANNELS_LAST=channels_last,
        VECTOR=vector,
    )


def _empty_planes(like: Tensor, top: int, left: int) -> Planes:
    batch, channels, height, width = like.shape
    rows = round_up(height, PATCH_ROWS.value) + 2 * top
    pitch = round_up(width, PATCH_COLUMNS.value) + 2 * left
    check_rows(batch * rows * pitch)
    return Planes(like.new_empty(channels, batch, rows, pitch), top, left)


def _to_planes(image: Tensor, rectangle: Rectangle) -> Planes:
    # A margin of whole vectors keeps the map aligned.
    planes = _empty_planes(image, rectangle.height // 2, round_up(rectangle.width // 2, 8))
    _copy_planes(image, planes, to_planes=True)
    return planes


def _apply(
    planes: Planes, rectangle: Rectangle, weights: Tensor, identity: bool, like: Tensor
) -> Tensor:
    batch, channels, height, width = like.shape
    bands = like.new_empty(channels, PATCH_COLUMNS.value, rectangle.height * planes.span)
    launch(
        _spread_bands,
        _BAND_TILES,
        lambda tiles: channels * ceil_div(bands.shape[2], tiles["DEPTH"]),
        *(weights, bands, rectangle.height, rectangle.width),
        SPAN=planes.span,
    )
    result = _empty_planes(like, 0, 0)
    down, across = ceil_div(height, PATCH_ROWS.value), ceil_div(width, PATCH_COLUMNS.value)
    launch(
        _convolve,
        _PRODUCT_TILES[like.itemsize],
        lambda tiles: channels * ceil_div(batch * down * across, tiles["ROWS"]),
        *(planes.data, bands, weights, result.data),
        *(batch, down, across, rectangle.height, len(rectangle.slots)),
        IDENTITY=identity,
        SPAN=planes.span,
        PRECISION=dot_precision(like.dtype),
    )
    out = empty_map(like)
    _copy_planes(out, result, to_planes=False)
    return out


def _table_gradient(x: Planes, grad: Planes, rectangle: Rectangle, height: int) -> Tensor:
    channels, batch, rows, pitch = x.data.shape
    down, across = PATCH_ROWS.value, PATCH_COLUMNS.value
    groups = ceil_div(rectangle.height, down)
    parts = min(
        batch * ceil_div(rows * pitch, 2**13), ceil_div(_PROGRAMS_WANTED, channels * groups)
    )
    sums = x.data.new_empty(channels, parts, groups, x.span, down, across, dtype=torch.float32)
    launch(
        _correlate,
        _PRODUCT_TILES[x.data.itemsize],
        lambda tiles: channels * parts * ceil_div(groups * x.span, tiles["ROWS"]),
        *(x.data, grad.data, sums, parts, batch, height, x.top, pitch, rows * pitch, groups),
        SPAN=x.span,
        PRECISION=dot_precision(x.data.dtype),
    )
    # A tap's terms lie on a diagonal: one column on for each output.
    column = sums.stride(3)
    diagonals = sums.as_strided(
        (channels, parts, groups, down, rectangle.width, across),
        (*sums.stride()[:3], across, column, column + 1),
        (x.left - rectangle.width // 2) * column,
    )
    taps = diagonals.sum((1, 5)).flatten(1)[:, : len(rectangle.slots)]
    return torch.cat([taps, grad.data.flatten(1).sum(1, True, dtype=torch.float32)], dim=1)


def forward(x: Tensor, branches: Branches, parameters: list[Tensor]) -> Tensor:
    rectangle = as_rectangle(branches)
    weights = rectangle.merge(parameters, 1)
    return _apply(_to_planes(x, rectangle), rectangle, weights, branches.identity, x)


def backward(
    grad: Tensor,
    x: Tensor,
    branches: Branches,
    parameters: list[Tensor],
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    rectangle = as_rectangle(branches)
    if (grad.stride(1) == 1) != (x.stride(1) == 1):  # Only the kernels for x's layout were checked.
        grad = empty_map(x).copy_(grad)
    upstream = _to_planes(grad, rectangle)
    grads = [x.new_empty(0)]
    if for_input:
        weights = rectangle.merge(parameters, 1, mirrored=True)
        grads = [_apply(upstream, rectangle, weights, branches.identity, x)]
    if for_parameters:
        gradient = _table_gradient(_to_planes(x, rectangle), upstream, rectangle, x.shape[2])
        grads += rectangle.split(gradient, parameters)
    return grads
