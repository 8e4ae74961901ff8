"""The device and the precision that a detector runs in."""

from typing import Literal, get_args

import torch

from uavkernels.errors import InputError

Precision = Literal["float32", "bfloat16", "float16"]


def choose_dtype(precision: str) -> torch.dtype:
    if precision not in get_args(Precision):
        names = ", ".join(get_args(Precision))
        raise InputError(f"precision must be one of {names}, not {precision!r}")
    return getattr(torch, precision)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device if it works; with no name, a CUDA GPU if there is one, else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch asserts.
        raise InputError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from None
