"""FFT attention by matrix products, in four launches.

Hartley transforms along the rows and then the columns give a real map T. The DFT at (k, l) is a
sum of T at the four frequencies (+-k, +-l), so the mask is applied to such fours. That gives the
Hartley transforms of the filtered map's real and imaginary parts: two planes, each a pixel matrix.
In all it takes six real matrix products, where complex DFTs take fourteen.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.fft_attention.triton_lines import (
    hartley_matrix,
    head_and_tail,
    load_lines,
    transform,
)
from uavkernels.ops.fft_attention.triton_modulus import Output, modulus
from uavkernels.ops.gpu.matrices import ceil_div, check_rows, pixel_matrix, wide_or_single
from uavkernels.ops.gpu.triton_launch import aligned, kernel, launch

_LINE_TILES = [
    {"LINES": 32, "CHUNK": 16, "num_warps": 4, "num_stages": 1},
    {"LINES": 64, "CHUNK": 16, "num_warps": 4, "num_stages": 2},
]
_FOUR_TILES = [{"ELEMENTS": 512, "num_warps": 4}]


@triton.jit
def _lines(count: tl.tensor, channels: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    """Return each line's place among `count` and its channel, as columns, and which exist."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    return line // channels, line % channels, line < count * channels


@triton.jit
def _fourier(four: tl.tuple, i: tl.constexpr) -> tl.tuple:
    """Return twice the DFT at (k, l), (k, -l), (-k, l) or (-k, -l), from Hartley's four there."""
    return four[i ^ 1] + four[i ^ 2], four[i ^ 3] - four[i]


@triton.jit
def _hartley(real: tl.tuple, imaginary: tl.tuple, i: tl.constexpr) -> tl.tuple:
    """Invert `_fourier` for the DFT of a complex map. The result is doubled too."""
    return (
        real[i ^ 1] + real[i ^ 2] - imaginary[i] + imaginary[i ^ 3],
        imaginary[i ^ 1] + imaginary[i ^ 2] + real[i] - real[i ^ 3],
    )


@triton.jit
def _mirrors(k: tl.tensor, l: tl.tensor, present: tl.tensor, sides: tl.tuple) -> tl.tuple:  # noqa: E741
    """Return the four frequencies' rows and columns, and which of them are not repeats."""
    up, back = tl.where(k == 0, 0, sides[0] - k), tl.where(l == 0, 0, sides[1] - l)
    new = present, present & (back != l), present & (up != k), present & (up != k) & (back != l)
    return (k, k, up, up), (l, back, l, back), new


@kernel
def _transform_axis(
    source: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    source_stride: tl.int64,
    count: int,
    size: int,
    spacing: int,
    channels: int,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    VECTOR: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Transform lines whose pixels are `spacing` apart: 1 in a row, the width in a column."""
    channels, source_stride = aligned(channels, VECTOR), aligned(source_stride, VECTOR)
    place, channel, present = _lines(count, channels, LINES)
    first = (place // spacing * size * spacing + place % spacing).to(tl.int64)
    starts = source + first * source_stride + channel
    lines = load_lines(starts, spacing * source_stride, size, present, HEAD, TAIL)
    for start in range(0, size, CHUNK):
        at = start + tl.arange(0, CHUNK)[None, :]
        to = out + (first + at * spacing) * channels + channel
        tl.store(to, transform(lines, matrix, at), present & (at < size))


@kernel
def _transform_columns_and_mask(
    source: tl.tensor,
    matrix: tl.tensor,
    weight: tl.tensor,
    planes: tl.tensor,
    spectrum: tl.tensor,
    weight_batch_stride: tl.int64,
    weight_row_stride: int,
    weight_column_stride: int,
    batch: int,
    height: int,
    width: int,
    channels: int,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    VECTOR: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Transform and mask columns l and -l together, keeping T in `spectrum` if there is one."""
    channels, columns = aligned(channels, VECTOR), width // 2 + 1
    place, channel, present = _lines(batch * columns, channels, LINES)
    index, column = (place // columns).to(tl.int64), place % columns
    # Offsets within an image take 32 bits, which saves many registers.
    image, step = index * height * width * channels + channel, width * channels
    starts = source + image + column * channels
    ahead = load_lines(starts, step, height, present, HEAD, TAIL)
    starts = source + image + (width - column) % width * channels
    behind = load_lines(starts, step, height, present, HEAD, TAIL)
    weight += index * aligned(weight_batch_stride, VECTOR) + channel
    planes, second = planes + image, tl.cast(batch, tl.int64) * height * step
    scale = 0.25 / (height * width)

    for start in range(0, height // 2 + 1, CHUNK):
        k = start + tl.arange(0, CHUNK)[None, :]
        wanted = present & (k <= height // 2)
        ys, xs, new = _mirrors(tl.minimum(k, height // 2), column, wanted, (height, width))
        four: tl.tuple = ()
        for i in tl.static_range(4):
            four += (transform(behind if i % 2 else ahead, matrix, ys[i]),)
        real: tl.tuple = ()
        imaginary: tl.tuple = ()
        for i in tl.static_range(4):
            at = ys[i] * aligned(weight_row_stride, VECTOR)
            at += xs[i] * aligned(weight_column_stride, VECTOR)
            gain = tl.load(weight + at, wanted, 0).to(tl.float32) * scale
            a, b = _fourier(four, i)
            real, imaginary = real + (gain * a,), imaginary + (gain * b,)  # noqa: RUF005
        for i in tl.static_range(4):
            at = ys[i] * step + xs[i] * channels
            a, b = _hartley(real, imaginary, i)
            tl.store(planes + at, a, new[i])
            tl.store(planes + second + at, b, new[i])
            if spectrum is not None:
                tl.store(spectrum + image + at, four[i], new[i])


@kernel
def _transform_rows_and_combine(
    planes: tl.tensor,
    matrix: tl.tensor,
    x: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    rows: int,
    width: int,
    channels: int,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    VECTOR: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    channels = aligned(channels, VECTOR)
    row, channel, present = _lines(rows, channels, LINES)
    first = row.to(tl.int64) * width
    starts = planes + first * channels + channel
    real = load_lines(starts, channels, width, present, HEAD, TAIL)
    starts += tl.cast(rows, tl.int64) * width * channels
    imaginary = load_lines(starts, channels, width, present, HEAD, TAIL)
    alphas, betas = tl.load(alpha + channel), tl.load(beta + channel).to(tl.float32)
    for start in range(0, width, CHUNK):
        at = start + tl.arange(0, CHUNK)[None, :]
        wanted = present & (at < width)
        residual = tl.load(x + (first + at) * aligned(x_stride, VECTOR) + channel, wanted)
        size = modulus(transform(real, matrix, at), transform(imaginary, matrix, at))
        tl.store(out + (first + at) * channels + channel, alphas * size + betas * residual, wanted)


@kernel
def _differentiate_mask(
    planes: tl.tensor,
    spectrum: tl.tensor,
    weight: tl.tensor,
    grad_spectrum: tl.tensor,
    grad_weight: tl.tensor,
    weight_batch_stride: tl.int64,
    weight_row_stride: int,
    weight_column_stride: int,
    batch: int,
    height: int,
    width: int,
    channels: int,
    VECTOR: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Differentiate the masking. `planes` holds the Hartley transforms of its gradient."""
    channels, rows, columns = aligned(channels, VECTOR), height // 2 + 1, width // 2 + 1
    pieces = tl.cdiv(columns * channels, ELEMENTS)
    row = tl.program_id(0) // pieces
    element = tl.program_id(0) % pieces * ELEMENTS + tl.arange(0, ELEMENTS)
    index, channel, present = (
        (row // rows).to(tl.int64),
        element % channels,
        element < columns * channels,
    )
    ys, xs, new = _mirrors(row % rows, element // channels, present, (height, width))
    weight += index * aligned(weight_batch_stride, VECTOR) + channel
    scale = 0.25 / (height * width)

    places: tl.tuple = ()
    four: tl.tuple = ()
    of_real: tl.tuple = ()
    of_imaginary: tl.tuple = ()
    for i in tl.static_range(4):
        at = ((index * height + ys[i]) * width + xs[i]) * channels + channel
        places += (at,)
        four += (tl.load(spectrum + at, present, 0),)
        of_real += (tl.load(planes + at, present, 0),)
        at += tl.cast(batch, tl.int64) * height * width * channels
        of_imaginary += (tl.load(planes + at, present, 0),)
    real: tl.tuple = ()
    imaginary: tl.tuple = ()
    for i in tl.static_range(4):
        a, b = _fourier(of_real, i)
        c, d = _fourier(of_imaginary, i)
        a, b = (a - d) * scale, (b + c) * scale
        c, d = _fourier(four, i)
        tl.store(grad_weight + places[i], a * c + b * d, new[i])
        at = ys[i] * aligned(weight_row_stride, VECTOR) + xs[i] * aligned(
            weight_column_stride, VECTOR
        )
        gain = tl.load(weight + at, present, 0)
        real, imaginary = real + (gain * a,), imaginary + (gain * b,)  # noqa: RUF005
    for i in tl.static_range(4):
        tl.store(grad_spectrum + places[i], _hartley(real, imaginary, i)[0], new[i])


class _Filter:
    """The launches for one call."""

    def __init__(self, value: Tensor, weight: Tensor) -> None:
        self.batch, self.channels, self.height, self.width = value.shape
        lines = 2 * self.batch * max(self.height, self.width)
        check_rows(self.channels * max(lines, self.height * self.width))
        self.value = pixel_matrix(value)
        # The mask keeps its size where it broadcasts, but for the channels.
        weight = weight.expand(-1, self.channels, -1, -1)
        self.weight = pixel_matrix(weight).contiguous()
        strides = self.weight.unflatten(0, (len(weight), *weight.shape[2:]))
        strides = strides.expand(self.batch, self.height, self.width, -1).stride()[:3]
        self.numbers = (*strides, self.batch, self.height, self.width, self.channels)

    def launch_lines(
        self, function: Any, count: int, size: int, vector: int, *arguments: Any
    ) -> None:
        source, *others = arguments
        launch(
            function,
            _LINE_TILES,
            lambda tiles: ceil_div(count * self.channels, tiles["LINES"]),
            *(source, hartley_matrix(size, source.device), *others),
            **head_and_tail(size),
            VECTOR=vector,
        )

    def along(self, axis: int, source: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        size, spacing = (self.height, self.width) if axis == 0 else (self.width, 1)
        out, count = source.new_empty(source.shape, dtype=dtype), len(source) // size
        self.launch_lines(
            _transform_axis,
            *(count, size, wide_or_single(self.channels, source)),
            *(source, out, source.stride(0), count, size, spacing, self.channels),
        )
        return out

    def masked(self, spectrum: Tensor | None = None) -> Tensor:
        """Return the filtered map's two planes, whose rows are yet to be transformed back."""
        rows = self.along(1, self.value)
        planes = rows.new_empty(2 * len(rows), self.channels)
        self.launch_lines(
            _transform_columns_and_mask,
            *(self.batch * (self.width // 2 + 1), self.height),
            wide_or_single(self.channels, self.weight),
            *(rows, self.weight, planes, spectrum, *self.numbers),
        )
        return self.along(0, planes)


def forward(value: Tensor, weight: Tensor, output: Output) -> Tensor:
    call, x = _Filter(value, weight), output.x
    out, rows = x.new_empty(x.shape), call.batch * call.height
    call.launch_lines(
        _transform_rows_and_combine,
        *(rows, call.width, wide_or_single(call.channels, x), call.masked()),
        *(x, output.alpha, output.beta, out, x.stride(0), rows, call.width, call.channels),
    )
    return out


def backward(grad: Tensor, value: Tensor, weight: Tensor, output: Output) -> tuple[Tensor, ...]:
    """Return the gradients of x, the value and the weight, and the sums of `Output`.

    The first two are pixel matrices, and the third is a full map.
    """
    call = _Filter(value, weight)
    spectrum, by_spectrum = (grad.new_empty(grad.shape, dtype=torch.float32) for _ in range(2))
    by_x, planes, sums = output.differentiate_planes(grad, call.along(1, call.masked(spectrum)))
    planes = call.along(0, call.along(1, planes))
    is_summed = weight.shape != value.shape
    by_weight = grad.new_empty(grad.shape, dtype=torch.float32 if is_summed else weight.dtype)
    rows, elements = call.batch * (call.height // 2 + 1), (call.width // 2 + 1) * call.channels
    launch(
        _differentiate_mask,
        _FOUR_TILES,
        lambda tiles: rows * ceil_div(elements, tiles["ELEMENTS"]),
        *(planes, spectrum, call.weight, by_spectrum, by_weight, *call.numbers),
        VECTOR=wide_or_single(call.channels, call.weight),
    )
    by_value = call.along(1, call.along(0, by_spectrum), value.dtype)
    by_weight = by_weight.view(call.batch, call.height, call.width, -1).permute(0, 3, 1, 2)
    return by_x, by_value, by_weight, sums
