"""Bilinear sampling in Triton. A tile is some items, each a query's head, by some channels."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.gpu.matrices import ceil_div, power_of_two, wide_or_single
from uavkernels.ops.gpu.triton_launch import Tiles, aligned, kernel, launch
from uavkernels.ops.sampling import Gradients, Samples

FAR = tl.constexpr(1e9)  # Outside any map, and still a 32-bit integer beside a pixel's own place.

_FORWARD_TILES = [
    {"ELEMENTS": 1024, "UNROLL": 1, "num_warps": 4},
    {"ELEMENTS": 256, "UNROLL": 4, "num_warps": 1},
]
_BACKWARD_TILES = [{"ELEMENTS": 512, "num_warps": 4}, {"ELEMENTS": 1024, "num_warps": 4}]


@triton.jit
def _coordinate(
    position: tl.tensor, own: tl.tensor, side: tl.tensor, RELATIVE: tl.constexpr
) -> tl.tuple:
    """Return the pixel at or before a position, and the distance from it."""
    if not RELATIVE:
        position *= side
    # This also keeps the product and the difference apart. Fused, they would round a pixel's
    # centre into another cell than the reference does.
    position = tl.where(tl.abs(position) < FAR, position, -FAR)
    if not RELATIVE:
        position -= 0.5
    whole = tl.floor(position)
    return whole.to(tl.int32) + (own if RELATIVE else 0), position - whole


@triton.jit
def _cell(
    position: tl.tensor,
    level: tl.tensor,
    query: tl.tensor,
    present: tl.tensor,
    RELATIVE: tl.constexpr,
) -> tl.tuple:
    """Return the four corners' tokens, which of them are on the map, and the place between them."""
    first, height, width = tl.load(level), tl.load(level + 1), tl.load(level + 2)
    x, across = _coordinate(tl.load(position, present, 0), query % width, width, RELATIVE)
    y, down = _coordinate(tl.load(position + 1, present, 0), query // width, height, RELATIVE)
    left, right = (x >= 0) & (x < width), (x >= -1) & (x < width - 1)
    top, bottom = present & (y >= 0) & (y < height), present & (y >= -1) & (y < height - 1)
    token = first + tl.where(top | bottom, y, 0) * width + tl.where(left | right, x, 0)
    tokens = token, token + 1, token + width, token + width + 1
    return tokens, (top & left, top & right, bottom & left, bottom & right), across, down


@triton.jit
def _shares(across: tl.tensor, down: tl.tensor) -> tl.tuple:
    return (1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across


@kernel
def _sample(
    value: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    add_to: tl.tensor,
    out: tl.tensor,
    value_stride: tl.int64,
    positions_stride: tl.int64,
    weights_stride: tl.int64,
    add_to_stride: tl.int64,
    items: int,
    heads: int,
    width: int,
    queries: int,
    tokens: int,
    weights_step: int,
    POINTS: tl.constexpr,
    RELATIVE: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    ITEMS: tl.constexpr = ELEMENTS // CHANNELS
    width, value_stride = aligned(width, VECTOR), aligned(value_stride, VECTOR)
    blocks = tl.cdiv(width, CHANNELS)
    item = tl.program_id(0) // blocks * ITEMS + tl.arange(0, ITEMS)[:, None]
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    present, row, head = item < items, item // heads, item % heads
    first_token, query = row // queries * tokens, row % queries
    row, column, wanted = row.to(tl.int64), head * width + channel, channel < width
    positions += row * positions_stride + head * (2 * POINTS)

    total = tl.zeros((ITEMS, CHANNELS), tl.float32)
    for point in tl.range(POINTS, loop_unroll_factor=UNROLL):
        corners, on_map, across, down = _cell(
            positions + 2 * point, levels + 3 * point, query, present, RELATIVE
        )
        shares, weight = _shares(across, down), 1.0
        if weights is not None:
            weight = tl.load(
                weights + row * weights_stride + head * weights_step + point, present, 0
            )
        for corner in tl.static_range(4):
            source = value + (first_token + corners[corner]).to(tl.int64) * value_stride + column
            total += weight * shares[corner] * tl.load(source, on_map[corner] & wanted, 0)
    if add_to is not None:
        total += tl.load(add_to + row * aligned(add_to_stride, VECTOR) + column, present & wanted)
    tl.store(out + item.to(tl.int64) * width + channel, total, present & wanted)


@kernel
def _differentiate(
    value: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    grad: tl.tensor,
    grad_positions: tl.tensor,
    grad_weights: tl.tensor,
    grad_value: tl.tensor,
    targets: tl.tensor,
    factors: tl.tensor,
    value_stride: tl.int64,
    positions_stride: tl.int64,
    weights_stride: tl.int64,
    grad_stride: tl.int64,
    items: int,
    heads: int,
    width: int,
    queries: int,
    tokens: int,
    weights_step: int,
    POINTS: tl.constexpr,
    RELATIVE: tl.constexpr,
    VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Write the gradients, with one program for each point of a tile's items."""
    ITEMS: tl.constexpr = ELEMENTS // CHANNELS
    width, value_stride = aligned(width, VECTOR), aligned(value_stride, VECTOR)
    item = tl.program_id(0) // POINTS * ITEMS + tl.arange(0, ITEMS)[:, None]
    point = tl.program_id(0) % POINTS
    present, row, head = item < items, item // heads, item % heads
    first_token, query, row = row // queries * tokens, row % queries, row.to(tl.int64)
    positions += row * positions_stride + (head * POINTS + point) * 2
    corners, on_map, across, down = _cell(positions, levels + 3 * point, query, present, RELATIVE)
    shares, weight = _shares(across, down), 1.0
    if weights is not None:
        weight = tl.load(weights + row * weights_stride + head * weights_step + point, present, 0)
    grad += row * aligned(grad_stride, VECTOR)

    by_weight = tl.zeros((ITEMS, CHANNELS), tl.float32)
    by_x, by_y = by_weight, by_weight
    for start in range(0, width, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)[None, :]
        column, wanted = head * width + channel, channel < width
        upstream = tl.load(grad + column, present & wanted, 0).to(tl.float32)
        pixels: tl.tuple = ()
        for corner in tl.static_range(4):
            token, mask = (first_token + corners[corner]).to(tl.int64), on_map[corner] & wanted
            pixels += (tl.load(value + token * value_stride + column, mask, 0).to(tl.float32),)
        if grad_value is not None:
            for corner in tl.static_range(4):
                token, mask = (first_token + corners[corner]).to(tl.int64), on_map[corner] & wanted
                term = weight * shares[corner] * upstream
                tl.atomic_add(grad_value + token * heads * width + column, term, mask, "relaxed")
        top = (1 - across) * pixels[0] + across * pixels[1]
        bottom = (1 - across) * pixels[2] + across * pixels[3]
        by_weight += upstream * ((1 - down) * top + down * bottom)
        by_x += upstream * ((1 - down) * (pixels[1] - pixels[0]) + down * (pixels[3] - pixels[2]))
        by_y += upstream * (bottom - top)

    sample = item.to(tl.int64) * POINTS + point
    grad_x, grad_y = weight * tl.sum(by_x, 1)[:, None], weight * tl.sum(by_y, 1)[:, None]
    if not RELATIVE:
        grad_x *= tl.load(levels + 3 * point + 2)
        grad_y *= tl.load(levels + 3 * point + 1)
    tl.store(grad_positions + 2 * sample, grad_x, present)
    tl.store(grad_positions + 2 * sample + 1, grad_y, present)
    tl.store(grad_weights + sample, tl.sum(by_weight, 1)[:, None], present)
    if targets is not None:
        for corner in tl.static_range(4):
            target = tl.where(on_map[corner], (first_token + corners[corner]) * heads + head, -1)
            tl.store(targets + 4 * sample + corner, target, present)
            tl.store(factors + 4 * sample + corner, weight * shares[corner], present)


def _channels(samples: Samples) -> int:
    return max(8, min(128, power_of_two(samples.width)))


def _item_blocks(samples: Samples, tiles: Tiles) -> int:
    return ceil_div(samples.items, tiles["ELEMENTS"] // _channels(samples))


def _arguments(samples: Samples, like_out: Tensor | None, *outputs: Tensor | None) -> list[Any]:
    strided = (*samples[:3], like_out)
    strides = [0 if matrix is None else matrix.stride(0) for matrix in strided]
    return [*samples[:4], like_out, *outputs, *strides, *samples.sizes()]


def _constants(samples: Samples, like_out: Tensor | None) -> dict[str, Any]:
    return {
        "POINTS": len(samples.levels),
        "RELATIVE": samples.relative,
        "VECTOR": wide_or_single(samples.width, samples.value, like_out),
        "CHANNELS": _channels(samples),
    }


def sample(samples: Samples, add_to: Tensor | None, out: Tensor) -> None:
    launch(
        _sample,
        _FORWARD_TILES,
        lambda tiles: _item_blocks(samples, tiles) * ceil_div(samples.width, _channels(samples)),
        *_arguments(samples, add_to, out),
        **_constants(samples, add_to),
    )


def differentiate(samples: Samples, grad: Tensor, gradients: Gradients) -> None:
    launch(
        _differentiate,
        _BACKWARD_TILES,
        lambda tiles: _item_blocks(samples, tiles) * len(samples.levels),
        *_arguments(samples, grad, *gradients),
        adds_to=gradients.value,
        **_constants(samples, grad),
    )
