"""FFT attention on a GPU: with no transform, by matrix products, or for large maps by cuFFT."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.buffers import empty_map
from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.matrices import alignment, as_map, pixel_matrix, probe_channels
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)
LONGEST_MATRIX_SIDE = 128


def _method(x: Tensor, weight: Tensor) -> str:
    if weight.shape[2:] == (1, 1):
        return "pointwise"
    return "matrix" if max(x.shape[2:]) <= LONGEST_MATRIX_SIDE else "cuFFT"


def route(backend: str, x: Tensor, weight: Tensor, *_: Any) -> str:
    method = _method(x, weight)
    size = f" {x.shape[2]}x{x.shape[3]}" if method == "matrix" else ""
    return f"{method}{size}, {alignment(x.shape[1])}"


def probe(
    draw: Draw, x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> tuple[Any, ...]:
    method, channels = _method(x, weight), probe_channels(x.shape[1])
    size = {"pointwise": (5, 7), "matrix": x.shape[2:], "cuFFT": (2, LONGEST_MATRIX_SIDE + 2)}[
        method
    ]
    weight = draw(weight, 2, channels, *((1, 1) if method == "pointwise" else size))
    value = None if value is None else draw(value, 2, channels, *size)
    return draw(x, 2, channels, *size), weight, draw(alpha, channels), draw(beta, channels), value


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    def example(channels: int, side: int, weight_side: int) -> tuple[Any, ...]:
        x, weight = data(2, channels, side, side), data(2, channels, weight_side, weight_side)
        return x, weight, exact(channels), exact(channels), x

    sizes = (96, 80, 1), (3, 19, 19), (96, 80, 80), (96, 128, 128), (96, 160, 160)
    return [example(*size) for size in sizes]


def _filter_by_cufft(value: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value's spectrum and the filtered map."""
    spectrum = torch.fft.fft2(value.to(torch.float32, memory_format=torch.contiguous_format))
    return spectrum, torch.fft.ifft2(spectrum * weight).contiguous()


def forward(
    backend: str, x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> Tensor:
    method, source = _method(x, weight), x if value is None else value
    output = load("fft_attention", "triton_modulus").Output.of(x, alpha, beta)
    if method == "matrix":
        return as_map(load("fft_attention", "triton_hartley").forward(source, weight, output), x)
    if method == "pointwise":
        return as_map(output.of_scaled(source, weight), x)
    return as_map(output.of_complex(_filter_by_cufft(source, weight)[1]), x)


def backward(
    backend: str,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    alpha: Tensor,
    beta: Tensor,
    value: Tensor | None,
) -> list[Tensor]:
    method, source = _method(x, weight), x if value is None else value
    output = load("fft_attention", "triton_modulus").Output.of(x, alpha, beta)
    grad = pixel_matrix(grad)
    if method == "pointwise":
        by_x, by_value, sums = output.differentiate_scaled(grad, value, weight)
        by_weight = sums[:, 2, :, None, None]
        by_value = by_value if value is None else as_map(by_value, value)
    elif method == "matrix":
        hartley = load("fft_attention", "triton_hartley")
        by_x, by_value, by_weight, sums = hartley.backward(grad, source, weight, output)
        by_value = as_map(by_value, source)
    else:
        spectrum, filtered = _filter_by_cufft(source, weight)
        by_x, by_filtered, sums = output.differentiate_complex(grad, filtered)
        by_product = torch.fft.fft2(by_filtered, norm="forward")
        by_weight = (by_product.conj() * spectrum).real
        by_value = torch.fft.ifft2(by_product.mul_(weight), norm="forward").real
        by_value = empty_map(source).copy_(by_value)

    by_x = as_map(by_x, x)
    if method != "matrix" or weight.shape != x.shape:
        by_weight = empty_map(weight).copy_(by_weight.sum_to_size(weight.shape))
    else:
        by_weight = as_map(by_weight, weight)
    grads = [by_x, by_weight, sums[:, 0].sum(0).to(alpha.dtype), sums[:, 1].sum(0).to(beta.dtype)]
    if value is not None:
        return [*grads, by_value]
    if by_value is not None:
        by_x += by_value
    return grads
