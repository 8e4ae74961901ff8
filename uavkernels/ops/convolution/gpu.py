"""`fused_conv2d` on a GPU."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.convolution.activations import NAMES
from uavkernels.ops.convolution.outputs import empty_result
from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.matrices import alignment, check_rows, probe_channels
from uavkernels.ops.gpu.operation import Allocate
from uavkernels.ops.gpu.self_check import Draw

BACKENDS = ("triton",)


def is_pointwise(weight: Tensor, stride: int, padding: int) -> bool:
    return (*weight.shape[2:], stride, padding) == (1, 1, 1, 0)


def route(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: int,
    allows_tf32: bool,
) -> str:
    form = "pointwise" if is_pointwise(weight, stride, padding) else "windows"
    sides = f"{alignment(x.shape[1])} to {alignment(len(weight))}"
    return f"{form}, {sides}, {NAMES[activation] or 'no activation'}{', TF32' * allows_tf32}"


def probe(
    draw: Draw,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    *options: Any,
) -> tuple[Any, ...]:
    def exact_in_tf32(like: Tensor, *shape: int) -> Tensor:
        return draw(like, *shape).bfloat16().to(like.dtype)

    side, stride, padding = (1, 1, 0) if is_pointwise(weight, stride, padding) else (3, 2, 1)
    inputs, outputs = 3 * probe_channels(x.shape[1]), 5 * probe_channels(len(weight))
    small, kernel = (
        exact_in_tf32(x, 2, inputs, 9, 11),
        exact_in_tf32(x, outputs, inputs, side, side),
    )
    return small, kernel, None if bias is None else draw(bias, outputs), stride, padding, *options


def examples(data: Allocate, exact: Allocate) -> list[tuple[Any, ...]]:
    def example(inputs: int, side: int, activation: str | None) -> tuple[Any, ...]:
        x, weight = data(2, inputs, 80, 80), data(64, inputs, side, side)
        allows_tf32 = x.dtype == torch.float32
        return x, weight, data(64), 1, side // 2, NAMES.index(activation), allows_tf32

    return [example(64, 3, "silu"), example(64, 1, None), example(3, 3, "relu")]


def forward(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    activation: int,
    allows_tf32: bool,
) -> Tensor:
    out = empty_result(x, weight, bias, stride, padding)
    check_rows(out.numel() // len(weight))
    load("convolution", backend).convolve(
        x, weight, bias, out, stride, padding, activation, allows_tf32
    )
    return out
