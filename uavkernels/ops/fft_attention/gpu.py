"""FFT attention on a GPU: with no transform, by matrix products, or for large maps by cuFFT."""

import importlib
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.buffers import empty_map
from uavkernels.ops.gpu.matrices import as_map, pixel_matrix
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)
LONGEST_MATRIX_SIDE = 128


def _kernels(name: str) -> Any:
    return importlib.import_module(f"uavkernels.ops.fft_attention.triton_{name}")


def route(backend: str, x: Tensor, weight: Tensor, *_: Any) -> str:
    if weight.shape[2:] == (1, 1):
        return "pointwise"
    return "matrix" if max(x.shape[2:]) <= LONGEST_MATRIX_SIDE else "cuFFT"


def probes(draw: Draw, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    def probe(size: tuple[int, int], weight_size: tuple[int, int]) -> tuple[Any, ...]:
        # A weight near 1 and a positive value keep the modulus from 0, where its slope turns.
        x, value, weight = draw(2, 8, *size), 5 + draw(2, 8, *size), draw(2, 8, *weight_size)
        return x.to(dtype), (1 + weight / 4).to(dtype), draw(8), draw(8), value.to(dtype)

    return [probe((5, 7), (1, 1)), probe((6, 19), (6, 19)), probe((2, 130), (2, 130))]


def _filter_by_cufft(value: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The spectrum over the map's area, and the filtered map."""
    spectrum = torch.fft.fft2(value.to(torch.float32, memory_format=torch.contiguous_format))
    return spectrum, torch.fft.ifft2(spectrum * weight).contiguous()


def forward(
    backend: str, x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> Tensor:
    way, source = route(backend, x, weight), x if value is None else value
    output = _kernels("modulus").Output.of(x, alpha, beta)
    if way == "matrix":
        return as_map(_kernels("hartley").forward(source, weight, output), x)
    if way == "pointwise":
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
    way, source = route(backend, x, weight), x if value is None else value
    output, grad = _kernels("modulus").Output.of(x, alpha, beta), pixel_matrix(grad)
    if way == "pointwise":
        by_x, by_value, sums = output.differentiate_scaled(grad, value, weight)
        by_weight = sums[:, 2, :, None, None]
        by_value = by_value if value is None else as_map(by_value, value)
    elif way == "matrix":
        by_x, by_value, by_weight, sums = _kernels("hartley").backward(grad, source, weight, output)
        by_value = as_map(by_value, source)
    else:
        spectrum, filtered = _filter_by_cufft(source, weight)
        by_x, by_filtered, sums = output.differentiate_complex(grad, filtered)
        by_product = torch.fft.fft2(by_filtered, norm="forward")
        by_weight = (by_product.conj() * spectrum).real
        by_value = torch.fft.ifft2(by_product.mul_(weight), norm="forward").real
        by_value = empty_map(source).copy_(by_value)

    by_x, by_weight = as_map(by_x, x), by_weight.sum_to_size(weight.shape)
    wanted = empty_map(weight)
    if (by_weight.dtype, by_weight.stride()) != (
        wanted.dtype,
        wanted.stride(),
    ) or way == "pointwise":
        by_weight = wanted.copy_(by_weight)
    grads = [by_x, by_weight, sums[:, 0].sum(0).to(alpha.dtype), sums[:, 1].sum(0).to(beta.dtype)]
    if value is not None:
        return [*grads, by_value]
    if by_value is not None:
        by_x += by_value
    return grads
