"""alpha * |z| + beta * x and its gradients in one pass, wherever z comes from."""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.gpu.matrices import ceil_div, pixel_matrix, wide_or_single
from uavkernels.ops.gpu.triton_launch import aligned, kernel, launch

# The forms of z: a pixel matrix times a number for each image and channel; a real pixel matrix
# and then an imaginary one; a contiguous complex map.
SCALED, PLANES, COMPLEX = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
PIXELS_IN_A_SUM = tl.constexpr(256)

_TILES = [
    {"PIXELS": 32, "CHANNELS": 32, "num_warps": 4},
    {"PIXELS": 64, "CHANNELS": 32, "num_warps": 8},
]


@triton.jit
def modulus(real: tl.tensor, imaginary: tl.tensor) -> tl.tensor:
    """Return the modulus. Scaling by a power of two keeps the squares in range, exactly."""
    larger = tl.maximum(tl.abs(real), tl.abs(imaginary))
    shrink = tl.where(larger > 1e18, 2.0**-70, tl.where(larger < 1e-18, 2.0**70, 1.0))
    grow = tl.where(larger > 1e18, 2.0**70, tl.where(larger < 1e-18, 2.0**-70, 1.0))
    real, imaginary = real * shrink, imaginary * shrink
    return tl.sqrt(real * real + imaginary * imaginary) * grow


@triton.jit
def _parts(
    index: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    stride: tl.tensor,
    sizes: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Return the offsets of z's real and imaginary parts."""
    batch, area, channels = sizes
    if FORM == COMPLEX:
        real = 2 * ((index * channels + channel) * area + pixel)
        imaginary = real + 1
    else:
        real = (index * area + pixel) * stride + channel
        imaginary = real + batch.to(tl.int64) * area * stride
    return real, imaginary


@kernel
def _combine(
    x: tl.tensor,
    z: tl.tensor,
    scales: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    x_stride: tl.int64,
    z_stride: tl.int64,
    batch: int,
    area: int,
    channels: int,
    FORM: tl.constexpr,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = aligned(channels, VECTOR)
    blocks, pieces, program = tl.cdiv(channels, CHANNELS), tl.cdiv(area, PIXELS), tl.program_id(0)
    index = (program // blocks // pieces).to(tl.int64)
    pixel = program // blocks % pieces * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    wanted = channel < channels
    present, row = wanted & (pixel < area), index * area + pixel
    stride, sizes = aligned(z_stride, VECTOR), (batch, area, channels)
    real, imaginary = _parts(index, pixel, channel, stride, sizes, FORM)
    if FORM == SCALED:
        scale = tl.load(scales + index * channels + channel, wanted).to(tl.float32)
        size = tl.abs(scale * tl.load(z + real, present))
    else:
        size = modulus(tl.load(z + real, present), tl.load(z + imaginary, present))
    residual = tl.load(x + row * aligned(x_stride, VECTOR) + channel, present).to(tl.float32)
    total = tl.load(alpha + channel, wanted) * size + tl.load(beta + channel, wanted) * residual
    tl.store(out + row * channels + channel, total, present)


@kernel
def _differentiate(
    x: tl.tensor,
    z: tl.tensor,
    scales: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    grad_z: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.int64,
    z_stride: tl.int64,
    grad_stride: tl.int64,
    batch: int,
    area: int,
    channels: int,
    FORM: tl.constexpr,
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write the gradients. With no `grad_z`, z is x scaled, and its gradient goes to x too."""
    channels = aligned(channels, VECTOR)
    blocks, pieces = tl.cdiv(channels, CHANNELS), tl.cdiv(area, PIXELS_IN_A_SUM)
    program = tl.program_id(0)
    index, first = (program // blocks // pieces).to(tl.int64), program // blocks % pieces
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    wanted, sizes = channel < channels, (batch, area, channels)
    alphas = tl.load(alpha + channel, wanted, 0).to(tl.float32)
    betas = tl.load(beta + channel, wanted, 0).to(tl.float32)

    by_alpha = tl.zeros((PIXELS, CHANNELS), tl.float32)
    by_beta, by_scale = by_alpha, by_alpha
    first *= PIXELS_IN_A_SUM
    for start in range(first, tl.minimum(first + PIXELS_IN_A_SUM, area), PIXELS):
        pixel = start + tl.arange(0, PIXELS)[:, None]
        present, row = wanted & (pixel < area), index * area + pixel
        upstream = tl.load(grad + row * aligned(grad_stride, VECTOR) + channel, present, 0)
        upstream = upstream.to(tl.float32)
        by_beta += upstream * tl.load(x + row * aligned(x_stride, VECTOR) + channel, present, 0)
        by_x = betas * upstream
        real, imaginary = _parts(index, pixel, channel, aligned(z_stride, VECTOR), sizes, FORM)
        to_real, to_imaginary = _parts(index, pixel, channel, channels, sizes, FORM)
        a = tl.load(z + real, present, 0).to(tl.float32)
        if FORM == SCALED:
            scale = tl.load(scales + index * channels + channel, wanted, 0).to(tl.float32)
            product = scale * a
            by_product = alphas * upstream * (tl.where(product > 0, 1.0, 0.0) - (product < 0))
            by_alpha += upstream * tl.abs(product)
            by_scale += by_product * a
            if grad_z is None:
                by_x += by_product * scale
            else:
                tl.store(grad_z + to_real, by_product * scale, present)
        else:
            b = tl.load(z + imaginary, present, 0)
            size = modulus(a, b)
            by_alpha += upstream * size
            size = tl.where(size == 0, 1.0, size)
            tl.store(grad_z + to_real, alphas * upstream * (a / size), present)
            tl.store(grad_z + to_imaginary, alphas * upstream * (b / size), present)
        tl.store(grad_x + row * channels + channel, by_x, present)

    sums += (program // blocks).to(tl.int64) * 3 * channels + channel
    tl.store(sums, tl.sum(by_alpha, 0)[None, :], wanted)
    tl.store(sums + channels, tl.sum(by_beta, 0)[None, :], wanted)
    tl.store(sums + 2 * channels, tl.sum(by_scale, 0)[None, :], wanted)


class Output(NamedTuple):
    """The op's last step. Maps go in and out as pixel matrices.

    Each `differentiate` gives the gradients of x and of z, and (B, 3, C): each image's share of
    those of alpha, beta and the scales.
    """

    x: Tensor
    alpha: Tensor
    beta: Tensor
    batch: int

    @classmethod
    def of(cls, x: Tensor, alpha: Tensor, beta: Tensor) -> Self:
        return cls(pixel_matrix(x), alpha.contiguous(), beta.contiguous(), len(x))

    def of_scaled(self, value: Tensor, weight: Tensor) -> Tensor:
        return self._combine(SCALED, pixel_matrix(value), self._scales(weight))

    def of_complex(self, z: Tensor) -> Tensor:
        return self._combine(COMPLEX, torch.view_as_real(z), None)

    def differentiate_scaled(self, grad: Tensor, value: Tensor | None, weight: Tensor) -> tuple:
        z = self.x if value is None else pixel_matrix(value)
        grad_z = None if value is None else z.new_empty(z.shape)
        return self._differentiate(SCALED, z, self._scales(weight), grad, grad_z)

    def differentiate_planes(self, grad: Tensor, z: Tensor) -> tuple:
        return self._differentiate(PLANES, z, None, grad, torch.empty_like(z))

    def differentiate_complex(self, grad: Tensor, z: Tensor) -> tuple:
        z = torch.view_as_real(z)
        by_x, by_z, sums = self._differentiate(COMPLEX, z, None, grad, torch.empty_like(z))
        return by_x, torch.view_as_complex(by_z), sums

    def _scales(self, weight: Tensor) -> Tensor:
        return weight.expand(self.batch, len(self.alpha), 1, 1).contiguous()

    def _sizes(self) -> tuple[int, int, int]:
        return self.batch, len(self.x) // self.batch, len(self.alpha)

    def _constants(self, form: Any, z: Tensor, grad: Tensor | None = None) -> dict[str, Any]:
        matrices = self.x, None if form == COMPLEX else z, grad
        return {"FORM": form.value, "VECTOR": wide_or_single(len(self.alpha), *matrices)}

    def _combine(self, form: Any, z: Tensor, scales: Tensor | None) -> Tensor:
        batch, area, channels = sizes = self._sizes()
        out = self.x.new_empty(self.x.shape)
        launch(
            _combine,
            _TILES,
            lambda t: batch * ceil_div(area, t["PIXELS"]) * ceil_div(channels, t["CHANNELS"]),
            *(self.x, z, scales, self.alpha, self.beta, out, self.x.stride(0), z.stride(0), *sizes),
            **self._constants(form, z),
        )
        return out

    def _differentiate(
        self, form: Any, z: Tensor, scales: Tensor | None, grad: Tensor, grad_z: Tensor | None
    ) -> tuple:
        batch, area, channels = sizes = self._sizes()
        pieces = ceil_div(area, PIXELS_IN_A_SUM.value)
        grad_x = self.x.new_empty(self.x.shape)
        sums = grad_x.new_empty(batch, pieces, 3, channels, dtype=torch.float32)
        launch(
            _differentiate,
            _TILES,
            lambda tiles: batch * pieces * ceil_div(channels, tiles["CHANNELS"]),
            *(self.x, z, scales, self.alpha, self.beta, grad, grad_x, grad_z, sums),
            *(self.x.stride(0), z.stride(0), grad.stride(0), *sizes),
            **self._constants(form, z, grad),
        )
        return grad_x, grad_z, sums.sum(1)
