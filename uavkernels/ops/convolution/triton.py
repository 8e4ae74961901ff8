"""A dense convolution as one matrix product, whose left factor is gathered from the map.

A row of that factor is the window around one output pixel, tap after tap. The bias and the
activation are applied in registers, which spares two passes over the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.convolution.gpu import is_pointwise
from uavkernels.ops.convolution.triton_activations import activate
from uavkernels.ops.gpu.matrices import ceil_div, pixel_matrix, token_matrix, wide_or_single
from uavkernels.ops.gpu.triton_launch import Tiles, aligned, kernel, launch


def _tiles(*sizes: tuple[int, int, int, int, int]) -> list[Tiles]:
    names = ("PIXELS", "OUTPUTS", "DEPTH", "num_warps", "num_stages")
    return [dict(zip(names, size, strict=True)) for size in sizes]


# By the size of an element, then for windows and for 1x1 kernels. The first suits small calls,
# which are not tuned.
_TILES = {
    (2, False): _tiles(
        (64, 32, 128, 4, 4), (64, 64, 64, 4, 4), (128, 64, 32, 4, 4), (128, 128, 64, 8, 3)
    ),
    (2, True): _tiles((64, 32, 64, 4, 4), (128, 64, 64, 8, 3), (128, 128, 64, 8, 3)),
    (4, False): _tiles((64, 32, 32, 4, 4), (128, 64, 16, 4, 4), (128, 128, 32, 8, 3)),
    (4, True): _tiles((64, 32, 32, 4, 4), (128, 64, 16, 4, 4)),
}
_UNALIGNED_TILES = _tiles((64, 32, 32, 4, 1), (128, 16, 32, 4, 1), (64, 64, 32, 4, 2))


@triton.jit
def _nearest_tf32(numbers: tl.tensor) -> tl.tensor:
    """Round, as tensor cores would only cut the digits off, and so shrink every layer's result."""
    bits = (numbers.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(numbers == numbers, bits.to(tl.float32, bitcast=True), numbers)  # Keeps NaN.


@kernel
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    weight_stride: tl.int64,
    pixels: int,
    height: int,
    width: int,
    channels: int,
    outputs: int,
    out_height: int,
    out_width: int,
    rows: int,
    columns: int,
    stride: int,
    padding: int,
    activation: int,
    POINTWISE: tl.constexpr,
    VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    channels, outputs = aligned(channels, VECTOR), aligned(outputs, OUT_VECTOR)
    x_stride, weight_stride = aligned(x_stride, VECTOR), aligned(weight_stride, VECTOR)
    blocks, depth = tl.cdiv(outputs, OUTPUTS), rows * columns * channels
    pixel = tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS)[:, None]
    output = tl.program_id(0) % blocks * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    present, wanted = pixel < pixels, output < outputs
    if POINTWISE:
        x += pixel * x_stride
    else:
        left = pixel % out_width * stride - padding
        top = pixel // out_width % out_height * stride - padding
        image = (pixel // out_width // out_height).to(tl.int64)
        x += ((image * height + top) * width + left) * x_stride
        top = tl.where(present, top, height)  # Which is off the map for every tap.
    weight += output * weight_stride

    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for start in range(0, depth, DEPTH):
        term = start + tl.arange(0, DEPTH)
        along = term[None, :]
        if POINTWISE:
            window = tl.load(x + along, present & (along < depth), 0)
        else:
            tap = along // channels
            down, across = tap // columns, tap % columns
            # As unsigned numbers, places before the map lie beyond it.
            inside = (top + down).to(tl.uint32) < tl.cast(height, tl.uint32)
            inside &= (left + across).to(tl.uint32) < tl.cast(width, tl.uint32)
            offset = (down * width + across) * x_stride + along % channels
            window = tl.load(x + offset, inside & (along < depth), 0)
        factors = tl.load(weight + term[:, None], wanted & (term[:, None] < depth), 0)
        if PRECISION == "tf32" and window.dtype == tl.float32:
            window, factors = _nearest_tf32(window), _nearest_tf32(factors)
        total = tl.dot(window, factors, total, input_precision=PRECISION)

    if bias is not None:
        total += tl.load(bias + output, wanted, 0)
    out += pixel.to(tl.int64) * outputs + output
    tl.store(out, activate(total, activation), present & wanted)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    stride: int,
    padding: int,
    activation: int,
    allows_tf32: bool,
) -> None:
    """Write the result into `out`, which is a dense channels-last map."""
    (outputs, channels, rows, columns), pixels = weight.shape, out.numel() // len(weight)
    source, factors = pixel_matrix(x), token_matrix(weight.permute(0, 2, 3, 1)[None])
    vector = wide_or_single(channels, source, factors)
    pointwise = is_pointwise(weight, stride, padding)
    launch(
        _convolve,
        _UNALIGNED_TILES if vector == 1 else _TILES[x.itemsize, pointwise],
        lambda tiles: ceil_div(pixels, tiles["PIXELS"]) * ceil_div(outputs, tiles["OUTPUTS"]),
        *(source, factors, None if bias is None else bias.contiguous(), out),
        *(source.stride(0), factors.stride(0), pixels, *x.shape[2:], channels, outputs),
        *(*out.shape[2:], rows, columns, stride, padding, activation),
        tuned_for=(weight.shape, stride),
        POINTWISE=pointwise,
        VECTOR=vector,
        OUT_VECTOR=wide_or_single(outputs),
        PRECISION="tf32x3" if x.itemsize == 4 and not allows_tf32 else "tf32",
    )
