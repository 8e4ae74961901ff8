"""What the references share: their precision rule, empty calls and bilinear sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.checks import autocast_enabled, is_exporting_onnx


def _widen(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_widen(item) for item in argument]
    if isinstance(argument, Tensor) and argument.dtype != torch.float64:
        return argument.float()
    return argument


def run_reference(formula: Callable[..., Tensor], main: Tensor, *arguments: Any) -> Tensor:
    """Run a formula in at least float32, as the kernels do, and return it in `main`'s type."""
    widened = _widen([main, *arguments])
    if not autocast_enabled(main.device.type):
        return formula(*widened).to(main.dtype)
    with torch.autocast(main.device.type, enabled=False):
        return formula(*widened).to(main.dtype)


def empty_result(shape: Sequence[int], main: Tensor, *others: Tensor | None) -> Tensor:
    """Return the result of a call with no elements. Every input gets a zero gradient from it."""
    result = main.new_zeros(shape)
    for tensor in (main, *others):
        if tensor is not None:
            result = result + tensor.flatten()[:0].sum().to(main.dtype)
    return result


def sample_bilinear(maps: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample maps (N, C, H, W) at pixel positions (N, h, w), with zero outside and at NaN."""
    height, width = maps.shape[-2:]
    # grid_sample's normalised grid holds whole pixels exactly only if the sides are powers of
    # two. Otherwise it rounds some into the cell on their left, where the derivative differs.
    # An ONNX graph takes no derivative, and the rounding up would fix its sizes.
    if not is_exporting_onnx():
        maps = F.pad(maps, (0, _power_of_two(width) - width, 0, _power_of_two(height) - height))
        height, width = maps.shape[-2:]
    grid = torch.stack([_normalise(x, width), _normalise(y, height)], dim=-1)
    return F.grid_sample(maps, grid, padding_mode="zeros", align_corners=False)


def _power_of_two(least: int) -> int:
    """Round up to a power of two. It loops, because a traced size has no `bit_length`."""
    size = 1
    while size < least:
        size *= 2
    return size


def _normalise(position: Tensor, size: int) -> Tensor:
    return (2 * position.nan_to_num(-2.0).clamp(-2, size + 1) + 1) / size - 1
