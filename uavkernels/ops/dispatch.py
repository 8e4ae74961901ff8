"""Picks the back end for each call. It is plain Python, which `torch.compile` traces."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from uavkernels.errors import BackendError, InputError
from uavkernels.ops import extension

BACKEND_VARIABLE = "UAVKERNELS_BACKEND"

# Gives the reason a back end cannot run a call, or None if it can.
Predicate = Callable[[str, torch.dtype], str | None]


def _why_not_gpu(device_type: str, dtype: torch.dtype) -> str | None:
    return "this release has no GPU kernels"


def _why_not_cpu(device_type: str, dtype: torch.dtype) -> str | None:
    if device_type != "cpu":
        return f"the tensors are on {device_type}"
    if dtype == torch.float64:
        return "the C++ kernels compute in float32, and the tensors are float64"
    return extension.load_error


def _why_not_reference(device_type: str, dtype: torch.dtype) -> str | None:
    return None


# In order of preference.
BACKENDS: dict[str, Predicate] = {
    "triton": _why_not_gpu,
    "cuda": _why_not_gpu,
    "cpu": _why_not_cpu,
    "reference": _why_not_reference,
}


class _Request(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_request = _Request()


def _check_name(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on one back end, which raises BackendError where it cannot."""
    previous, _request.name = _request.name, _check_name(name, "the back end")
    try:
        yield
    finally:
        _request.name = previous


def _requested() -> str | None:
    if _request.name is not None:
        return _request.name
    name = os.environ.get(BACKEND_VARIABLE)
    return _check_name(name, BACKEND_VARIABLE) if name else None


def select(device_type: str, dtype: torch.dtype) -> str:
    """The back end that runs a call on such tensors."""
    requested = _requested()
    if requested is None:
        return next(name for name, why_not in BACKENDS.items() if not why_not(device_type, dtype))
    reason = BACKENDS[requested](device_type, dtype)
    if reason is not None:
        raise BackendError(f"the {requested} back end was asked for, but {reason}")
    return requested


def backend_report(device_type: str, dtype: torch.dtype) -> dict[str, str | None]:
    """Each back end, with the reason it does not run, or None for the one that does."""
    requested = _requested()
    chosen = requested or select(device_type, dtype)
    passed_over = f"{chosen} was asked for" if requested else f"{chosen} is faster"
    return {
        name: why_not(device_type, dtype) or (None if name == chosen else passed_over)
        for name, why_not in BACKENDS.items()
    }
