"""Picks the back end for each call. It is plain Python, which `torch.compile` traces.

Which GPU back end works is known only when a call really runs, so that is left to `gpu.choice`.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from uavkernels.errors import BackendError, InputError
from uavkernels.ops import checks, extension
from uavkernels.ops.gpu import availability, choice

BACKEND_VARIABLE = "UAVKERNELS_BACKEND"

# Gives the reason a back end cannot take tensors on such a device, or None if it can.
Predicate = Callable[[str], str | None]


def _why_not_triton(device_type: str) -> str | None:
    interpreted = device_type == "cpu" and availability.triton_interprets()
    return None if device_type == "cuda" or interpreted else f"the tensors are on {device_type}"


def _why_not_cuda(device_type: str) -> str | None:
    suits = device_type == availability.CUDA_DEVICE_TYPE
    return None if suits else f"the tensors are on {device_type}"


def _why_not_cpu(device_type: str) -> str | None:
    return extension.load_error if device_type == "cpu" else f"the tensors are on {device_type}"


BACKENDS: dict[str, Predicate] = {
    "triton": _why_not_triton,
    "cuda": _why_not_cuda,
    "cpu": _why_not_cpu,
    "reference": lambda _: None,
}


def _why_not(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    reason = BACKENDS[name](device_type)
    if reason is None and name != "reference" and dtype == torch.float64:
        return "its kernels compute in float32, and the tensors are float64"
    return reason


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
    """Run this thread's ops on one back end, for the length of a `with` block.

    The block outranks the environment variable `UAVKERNELS_BACKEND`. A backward pass runs on the
    back end of its forward pass, even after the block has ended. An op that the back end cannot
    run raises `BackendError`.

    Args:
        name: "cpu", "triton", "cuda", or "reference" for the formula in plain PyTorch.

    Returns:
        A context manager, which also works as a decorator.
    """
    previous, _request.name = _request.name, _check_name(name, "the back end")
    try:
        yield
    finally:
        _request.name = previous


def requested() -> str | None:
    """Return the back end that a `backend` block or the environment asks for, if any."""
    if _request.name is not None:
        return _request.name
    name = os.environ.get(BACKEND_VARIABLE)
    return _check_name(name, BACKEND_VARIABLE) if name else None


def select(main: Tensor, gpu_backends: Sequence[str]) -> str:
    """Return the back end for a call, or ANY_GPU. The op has kernels for `gpu_backends`."""
    if checks.is_exporting_onnx():
        return "reference"
    device, name = main.device, requested()
    if name is None:
        name = _default(device.type, main.dtype)
    elif reason := _why_not(name, device.type, main.dtype):
        raise BackendError(f"the {name} back end was asked for, but {reason}")
    if name in ("cpu", "reference") or torch.compiler.is_compiling():
        return name
    return name if choice.installed(name, gpu_backends, device) else "reference"


def _default(device_type: str, dtype: torch.dtype) -> str:
    if not _why_not("cuda", device_type, dtype):
        return availability.ANY_GPU
    return "reference" if _why_not("cpu", device_type, dtype) else "cpu"


def backend_for_device(name: str, main: Tensor) -> str:
    """Return `name` if that back end runs on `main`'s device, and else the device's default.

    An exported graph holds the name, and may since have moved to another device.
    """
    device_type = "cpu" if main.is_cpu else "cuda"
    if name in BACKENDS and not BACKENDS[name](device_type):
        return name
    return _default(device_type, main.dtype)


def backend_report(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Return for each back end the reason why it does not run, or None if it does."""
    reasons = {name: _why_not(name, device.type, dtype) for name in BACKENDS}
    for name in availability.GPU_BACKENDS:
        reasons[name] = reasons[name] or availability.why_absent(name, device)
    asked = requested()
    chosen = asked or _default(device.type, dtype)
    if chosen == availability.ANY_GPU:
        chosen = next(name for name in BACKENDS if not reasons[name])
    passed_over = f"{chosen} was asked for" if asked else f"{chosen} comes first"
    return {
        name: reason or (None if name == chosen else passed_over)
        for name, reason in reasons.items()
    }
