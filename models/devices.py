"""The device that a detector runs on."""

import torch

from uavkernels.errors import InputError


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device if it works; with no name, a CUDA GPU if there is one, else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch asserts.
        raise InputError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from None
