"""BatchNorm in Triton. A program takes some channels, in every `parts`-th tile of pixels.

Each direction sums over the pixels in parts, joins the parts, and then writes its map. No sum is
atomic, so the results are the same from run to run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.convolution.triton_activations import activate, activate_with_slope
from uavkernels.ops.gpu.matrices import ceil_div, wide_or_single
from uavkernels.ops.gpu.triton_launch import aligned, kernel, launch
from uavkernels.ops.gpu_batch_norm.gpu import tile_width

ELEMENTS_IN_A_TILE = 2048
MOST_PARTS = tl.constexpr(512)
JOINED_CHANNELS = tl.constexpr(8)
# The programs that sum and that write. The backward's need more registers, so fewer run at once.
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = (1024, 2048), (396, 1056)


@triton.jit
def _place(channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return this program's part, its channels as a row, and which of them exist."""
    blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tl.program_id(0) // blocks, channel, channel < channels


@triton.jit
def _standardiser(
    moments: tl.tensor, channel: tl.tensor, channels: tl.tensor, pixels: tl.tensor, eps: tl.tensor
) -> tl.tuple:
    """Return the mean, and one over the standard deviation."""
    unbiased = tl.load(moments + channels + channel, channel < channels, 1)
    variance = unbiased * ((pixels - 1) / pixels)
    return tl.load(moments + channel, channel < channels, 0), 1 / tl.sqrt(variance + eps)


@kernel
def _sum_moments(
    x: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.int64,
    pixels: int,
    channels: int,
    parts: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write each part's count, mean, and sum of squares around that mean."""
    channels, x_stride = aligned(channels, VECTOR), aligned(x_stride, VECTOR)
    part, channel, wanted = _place(channels, CHANNELS)
    x += channel
    # Sums around a value near the mean lose no digits when they are subtracted.
    origin = tl.load(x + part * PIXELS * x_stride, wanted, 0).to(tl.float32)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares, count = total, 0
    for start in range(part * PIXELS, pixels, parts * PIXELS):
        pixel = start + tl.arange(0, PIXELS)[:, None]
        present = wanted & (pixel < pixels)
        away = tl.where(present, tl.load(x + pixel * x_stride, present, 0) - origin, 0)
        total += away
        squares += away * away
        count += tl.minimum(PIXELS, pixels - start)
    summed = tl.sum(total, 0)[None, :]
    sums += part * 3 * channels + channel
    tl.store(sums, count, wanted)
    tl.store(sums + channels, origin + summed / count, wanted)
    tl.store(sums + 2 * channels, tl.sum(squares, 0)[None, :] - summed * summed / count, wanted)


@kernel
def _join_moments(
    sums: tl.tensor, moments: tl.tensor, pixels: int, channels: int, parts: int
) -> None:
    _, channel, wanted = _place(channels, JOINED_CHANNELS)
    part = tl.arange(0, MOST_PARTS)[:, None]
    sums += part * 3 * channels + channel
    present = wanted & (part < parts)
    counts, means = tl.load(sums, present, 0), tl.load(sums + channels, present, 0)
    mean = tl.sum(counts * means, 0)[None, :] / pixels
    squares = tl.load(sums + 2 * channels, present, 0) + counts * (means - mean) * (means - mean)
    tl.store(moments + channel, mean, wanted)
    tl.store(moments + channels + channel, tl.sum(squares, 0)[None, :] / (pixels - 1), wanted)


@kernel
def _normalise(
    x: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    eps: float,
    activation: int,
    pixels: int,
    channels: int,
    parts: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels, x_stride = aligned(channels, VECTOR), aligned(x_stride, VECTOR)
    part, channel, wanted = _place(channels, CHANNELS)
    mean, inverse = _standardiser(moments, channel, channels, pixels, eps)
    gain, offset = tl.load(weight + channel, wanted, 0), tl.load(bias + channel, wanted, 0)
    for start in range(part * PIXELS, pixels, parts * PIXELS):
        pixel = (start + tl.arange(0, PIXELS)[:, None]).to(tl.int64)
        present = wanted & (pixel < pixels)
        standard = (tl.load(x + pixel * x_stride + channel, present, 0) - mean) * inverse
        result = activate(standard * gain + offset, activation)
        if scale is not None:
            result = result * tl.load(scale) + tl.load(shift)
        tl.store(out + pixel * channels + channel, result, present)


@kernel
def _sum_gradients(
    x: tl.tensor,
    grad: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    eps: float,
    activation: int,
    pixels: int,
    channels: int,
    parts: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write each part's share of the gradients of the weight and bias, and any scale and shift."""
    channels = aligned(channels, VECTOR)
    x_stride, grad_stride = aligned(x_stride, VECTOR), aligned(grad_stride, VECTOR)
    part, channel, wanted = _place(channels, CHANNELS)
    mean, inverse = _standardiser(moments, channel, channels, pixels, eps)
    gain, offset = tl.load(weight + channel, wanted, 0), tl.load(bias + channel, wanted, 0)
    by_weight = tl.zeros((PIXELS, CHANNELS), tl.float32)
    by_bias, by_scale, by_shift = by_weight, by_weight, by_weight
    for start in range(part * PIXELS, pixels, parts * PIXELS):
        pixel = start + tl.arange(0, PIXELS)[:, None]
        present = wanted & (pixel < pixels)
        standard = (tl.load(x + pixel * x_stride + channel, present, 0) - mean) * inverse
        upstream = tl.load(grad + pixel * grad_stride + channel, present, 0).to(tl.float32)
        result, slope = activate_with_slope(standard * gain + offset, activation)
        by_weight += upstream * slope * standard
        by_bias += upstream * slope
        by_scale += upstream * result
        by_shift += upstream
    factor = 1.0 if scale is None else tl.load(scale)
    sums += part * (2 if scale is None else 4) * channels + channel
    tl.store(sums, factor * tl.sum(by_weight, 0)[None, :], wanted)
    tl.store(sums + channels, factor * tl.sum(by_bias, 0)[None, :], wanted)
    if scale is not None:
        tl.store(sums + 2 * channels, tl.sum(by_scale, 0)[None, :], wanted)
        tl.store(sums + 3 * channels, tl.sum(by_shift, 0)[None, :], wanted)


@kernel
def _join_gradients(
    sums: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    of_affine: tl.tensor,
    channels: int,
    parts: int,
) -> None:
    """Add up the parts. `of_affine` gets each channel's share of the scale's and the shift's."""
    _, channel, wanted = _place(channels, JOINED_CHANNELS)
    part = tl.arange(0, MOST_PARTS)[:, None]
    sums += part * (2 if of_affine is None else 4) * channels + channel
    targets: tl.tuple = (grad_weight, grad_bias)
    if of_affine is not None:
        targets += (of_affine, of_affine + channels)
    for i in tl.static_range(len(targets)):
        total = tl.sum(tl.load(sums + i * channels, wanted & (part < parts), 0), 0)
        tl.store(targets[i] + channel, total[None, :], wanted)


@kernel
def _differentiate(
    x: tl.tensor,
    grad: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_x: tl.tensor,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    eps: float,
    activation: int,
    pixels: int,
    channels: int,
    parts: int,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = aligned(channels, VECTOR)
    x_stride, grad_stride = aligned(x_stride, VECTOR), aligned(grad_stride, VECTOR)
    part, channel, wanted = _place(channels, CHANNELS)
    mean, inverse = _standardiser(moments, channel, channels, pixels, eps)
    gain, offset = tl.load(weight + channel, wanted, 0), tl.load(bias + channel, wanted, 0)
    # Every pixel also acts through the mean and the variance.
    through_variance = tl.load(grad_weight + channel, wanted, 0) / pixels
    through_mean = tl.load(grad_bias + channel, wanted, 0) / pixels
    factor = 1.0 if scale is None else tl.load(scale)
    for start in range(part * PIXELS, pixels, parts * PIXELS):
        pixel = (start + tl.arange(0, PIXELS)[:, None]).to(tl.int64)
        present = wanted & (pixel < pixels)
        standard = (tl.load(x + pixel * x_stride + channel, present, 0) - mean) * inverse
        upstream = tl.load(grad + pixel * grad_stride + channel, present, 0).to(tl.float32)
        _result, slope = activate_with_slope(standard * gain + offset, activation)
        by_standard = factor * upstream * slope - through_mean - standard * through_variance
        tl.store(grad_x + pixel * channels + channel, gain * inverse * by_standard, present)


class _Call:
    """What the launches over one pixel matrix share."""

    def __init__(self, x: Tensor, grad: Tensor | None = None) -> None:
        self.pixels, self.channels = x.shape
        width = tile_width(self.channels)
        self._vector = wide_or_single(self.channels, x, grad)
        self._tile = {"PIXELS": ELEMENTS_IN_A_TILE // width, "CHANNELS": width, "num_warps": 4}
        self._blocks = ceil_div(self.channels, width)
        summing, writing = _FORWARD_PROGRAMS if grad is None else _BACKWARD_PROGRAMS
        self.summed_parts = min(self._parts(summing), MOST_PARTS.value)
        self.written_parts = self._parts(writing)

    def _parts(self, programs: int) -> int:
        return min(ceil_div(self.pixels, self._tile["PIXELS"]), ceil_div(programs, self._blocks))

    def over_pixels(self, function: Any, parts: int, *arguments: Any) -> None:
        sizes = self.pixels, self.channels, parts
        programs = parts * self._blocks
        launch(function, [self._tile], lambda _: programs, *arguments, *sizes, VECTOR=self._vector)

    def over_parts(self, function: Any, *arguments: Any) -> None:
        programs, sizes = (
            ceil_div(self.channels, JOINED_CHANNELS.value),
            (self.channels, self.summed_parts),
        )
        launch(function, [{"num_warps": 8}], lambda _: programs, *arguments, *sizes)


def forward(
    x: Tensor, layer: tuple[Tensor | None, ...], eps: float, activation: int
) -> tuple[Tensor, Tensor]:
    """Return the result and the moments. The `layer` is its weight, bias, scale and shift."""
    call, out = _Call(x), x.new_empty(x.shape)
    sums = x.new_empty(call.summed_parts, 3, call.channels, dtype=torch.float32)
    moments = sums.new_empty(2, call.channels)
    call.over_pixels(_sum_moments, call.summed_parts, x, sums, x.stride(0))
    call.over_parts(_join_moments, sums, moments, call.pixels)
    numbers = x.stride(0), eps, activation
    call.over_pixels(_normalise, call.written_parts, x, moments, *layer, out, *numbers)
    return out, moments


def backward(
    grad: Tensor,
    x: Tensor,
    moments: Tensor,
    layer: tuple[Tensor, Tensor, Tensor | None],
    eps: float,
    activation: int,
) -> list[Tensor]:
    """Return the gradients of x, of the `layer`'s weight, bias and any scale, and of its shift."""
    call, (weight, bias, scale) = _Call(x, grad), layer
    inputs, numbers = (x, grad, moments, *layer), (x.stride(0), grad.stride(0), eps, activation)
    sums = moments.new_empty(call.summed_parts, 2 if scale is None else 4, call.channels)
    of_affine = None if scale is None else moments.new_empty(2, call.channels)
    grad_x, grads = x.new_empty(x.shape), [torch.empty_like(weight), torch.empty_like(bias)]
    call.over_pixels(_sum_gradients, call.summed_parts, *inputs, sums, *numbers)
    call.over_parts(_join_gradients, sums, *grads, of_affine)
    call.over_pixels(_differentiate, call.written_parts, *inputs, *grads, grad_x, *numbers)
    if of_affine is not None:
        grads += [shares.sum(0, keepdim=True) for shares in of_affine.unbind()]
    return [grad_x, *grads]
