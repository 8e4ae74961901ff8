"""The size and layout of a convolution's result, which the kernels and their fakes share."""

from typing import Any

from torch import Tensor


def result_size(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[int, int]:
    """Return the result's height and width."""
    sides = zip(x.shape[2:], weight.shape[2:], strict=True)
    height, width = ((side + 2 * padding - taps) // stride + 1 for side, taps in sides)
    return height, width


def empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, *_: Any
) -> Tensor:
    """Allocate the result as a channels-last map."""
    size = result_size(x, weight, stride, padding)
    return x.new_empty(x.shape[0], *size, weight.shape[0]).permute(0, 3, 1, 2)
