"""Prepares places on a map for `multi_scale_deformable_attention`, which samples anywhere."""

from typing import Any

import torch
from torch import Tensor, nn

from uavkernels.ops import dispatch
from uavkernels.ops.torch_internals import is_transformed


def suits_cpu_kernel(*tensors: Any) -> bool:
    """Return whether these are plain float32 CPU tensors, in a call that nothing records."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    return all(map(_is_plain, tensors)) and dispatch.select(tensors[0], ()) == "cpu"


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def is_within(tensor: Tensor, limit: float) -> bool:
    """Return whether every element is smaller than the limit in magnitude. NaN is not."""
    least, most = tensor.detach().aminmax()
    return -limit < least.item() and most.item() < limit


def exact_side(least: int) -> int:
    """Return the smallest side from `least` on where `as_location` keeps whole pixels exact.

    Dividing a half-integer by a sum of two powers of two, and multiplying back, loses nothing.
    """
    side = int(least)
    while side.bit_count() > 2:
        side += 1
    return side


def as_location(pixels: Tensor, size: int) -> Tensor:
    """Convert positions along one axis from pixels to shares of the map's side.

    The op converts them back, and the two roundings could move a whole pixel into the next cell,
    where the derivative differs. Such a location is moved by a few of its last digits.
    """
    location = (pixels + 0.5).div_(size)
    with torch.no_grad():
        cells_off = (location * size).sub_(0.5).floor_().sub_(pixels.floor())
        correction = cells_off.mul_(location.abs())
    return location.sub_(correction, alpha=2 * torch.finfo(pixels.dtype).eps)
