"""Argument checks that the ops share. Every error names the argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

# A size, or the name of a dimension that may have any size.
Shape = Sequence[int | str]


class ShapeError(ValueError):
    """Says that a tensor does not have the shape that its argument needs."""


def autocast_enabled(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def autocast(tensor: Tensor) -> Tensor:
    """Convert a tensor to autocast's type, as torch does for a convolution or a linear map."""
    device_type = tensor.device.type
    if autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def check_tensor(name: str, tensor: Any, shape: Shape | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
    if shape is not None and not _fits(tensor, shape):
        expected = ", ".join(map(str, shape))
        raise ShapeError(f"{name} must have shape ({expected}), not {tuple(tensor.shape)}")


def _fits(tensor: Tensor, shape: Shape) -> bool:
    sizes = tensor.shape
    if len(sizes) != len(shape):
        return False
    for i, wanted in enumerate(shape):
        if type(wanted) is not str and sizes[i] != wanted:
            return False
    return True


def check_companion(
    name: str, tensor: Any, shape: Shape | None, main_name: str, main: Tensor
) -> None:
    """Check a tensor that accompanies the op's main input.

    It must have the main input's device and type, or be float32 beside half-precision data. Under
    autocast, any mix of float32 and half precision is allowed.
    """
    check_tensor(name, tensor, shape)
    if tensor.device != main.device:
        raise ValueError(f"{name} is on {tensor.device}, but {main_name} is on {main.device}")
    if tensor.dtype != main.dtype and (
        torch.float64 in (tensor.dtype, main.dtype)
        or not (tensor.dtype == torch.float32 or autocast_enabled(main.device.type))
    ):
        raise TypeError(f"{name} is {tensor.dtype}, but {main_name} is {main.dtype}")


def as_list(name: str, items: Any, length: int | None = None) -> list[Any]:
    if not isinstance(items, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    if length is not None and len(items) != length:
        raise ValueError(f"{name} must have {length} entries, not {len(items)}")
    return list(items)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def is_exporting_onnx() -> bool:
    """Return whether an ONNX export is running, in which the ops use standard operators only."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
