"""The Hartley transform of lines of up to 128 numbers, on tensor cores and as exact as float32.

It is the real twin of the DFT: its matrix is cos + sin, and it is its own inverse but for a factor.
Each line is scaled to [-2, 2] and split into two float16 numbers, as is the matrix. Three of the
four products then hold 22 bits, at half the cost of doing the same in TF32.

Tiles have sides of a power of two, so a line is held as a head and a tail: 80 is 64 and 16.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.constants import cached_table
from uavkernels.ops.fft_attention.gpu import LONGEST_MATRIX_SIDE
from uavkernels.ops.gpu.matrices import power_of_two

SIDE = tl.constexpr(LONGEST_MATRIX_SIDE)


def _split_matrix(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    angles = index.outer(index) % size * (2 * torch.pi / size)
    matrix = torch.zeros(SIDE.value, SIDE.value, dtype=torch.float64)
    matrix[:size, :size] = angles.cos() + angles.sin()
    return torch.stack([matrix.half(), (matrix - matrix.half()).half()])


def hartley_matrix(size: int, device: torch.device) -> Tensor:
    return cached_table(device, _split_matrix, size)


def head_and_tail(size: int) -> dict[str, Any]:
    head = max(16, power_of_two(size) // 2)
    return {"HEAD": head, "TAIL": power_of_two(max(16, size - head))}


@triton.jit
def _split(numbers: tl.tensor) -> tl.tuple:
    high = numbers.to(tl.float16)
    return high, (numbers - high.to(tl.float32)).to(tl.float16)


@triton.jit
def load_lines(
    starts: tl.tensor,
    step: tl.tensor,
    size: tl.tensor,
    present: tl.tensor,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Load lines that begin at `starts` (lines, 1), and whose numbers are `step` apart."""
    at = tl.arange(0, HEAD)[None, :]
    head = tl.load(starts + at.to(tl.int64) * step, present & (at < size), 0).to(tl.float32)
    at = HEAD + tl.arange(0, TAIL)[None, :]
    tail = tl.load(starts + at.to(tl.int64) * step, present & (at < size), 0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(head), 1), tl.max(tl.abs(tail), 1))[:, None]
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return _split(head * inverse), _split(tail * inverse), scale


@triton.jit
def transform(lines: tl.tuple, matrix: tl.tensor, frequencies: tl.tensor) -> tl.tensor:
    """Return the lines' transform, of shape (lines, frequencies), at one row of up to 128.

    The lines are the product's right operand, of which a warp holds half as much as of the left.
    """
    head, tail, scale = lines
    to_head = matrix + frequencies.T * SIDE + tl.arange(0, head[0].shape[1])[None, :]
    to_tail = matrix + frequencies.T * SIDE + tl.arange(0, tail[0].shape[1])[None, :]
    to_tail += head[0].shape[1]
    high_head, high_tail = tl.load(to_head), tl.load(to_tail)
    # Small terms first: tensor cores truncate each sum.
    total = tl.dot(tl.load(to_head + SIDE * SIDE), head[0].T)
    total = tl.dot(tl.load(to_tail + SIDE * SIDE), tail[0].T, total)
    total = tl.dot(high_tail, tail[1].T, tl.dot(high_head, head[1].T, total))
    return scale * tl.dot(high_head, head[0].T, tl.dot(high_tail, tail[0].T, total)).T
