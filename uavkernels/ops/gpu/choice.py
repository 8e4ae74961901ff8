"""Runs a call on the first GPU back end whose kernels have passed their self-check."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uavkernels.errors import BackendError, FallbackWarning
from uavkernels.ops.gpu import self_check
from uavkernels.ops.gpu.availability import ANY_GPU, GPU_BACKENDS, why_absent
from uavkernels.ops.gpu.operation import Operation
from uavkernels.ops.gpu.trial import NoTileFitsError, Trial, current

Kernels = tuple[Operation, str, str, torch.device, torch.dtype]  # With the back end and route.

# The fault of each set of kernels that has been checked, or None if it has none.
_faults: dict[Kernels, str | None] = {}
_warned: set[str] = set()


def forward(operation: Operation, request: str, *inputs: Any) -> Any:
    result = _run(operation, request, operation.gpu.forward, inputs, inputs)
    return operation.formula_forward(*inputs) if result is None else result


def backward(operation: Operation, request: str, *arguments: Any) -> list[Tensor]:
    inputs = arguments[1 : 1 + operation.input_count]
    result = _run(operation, request, operation.gpu.backward, inputs, arguments)
    return operation.formula_backward(*arguments) if result is None else result


def _run(
    operation: Operation,
    request: str,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    arguments: Sequence[Any],
) -> Any:
    """None if the call is left to the formula."""
    device, dtype = inputs[0].device, inputs[0].dtype
    for backend in operation.gpu.BACKENDS:
        if request not in (ANY_GPU, backend):
            continue
        reason = why_absent(backend, device)
        if reason is None:
            kernels = (operation, backend, operation.gpu.route(backend, *inputs), device, dtype)
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                if current.trial is not None:
                    return function(backend, *arguments)
                if kernels not in _faults and not _is_capturing(device):
                    _faults[kernels] = _find_fault(*kernels)
                if kernels in _faults and _faults[kernels] is None:
                    try:
                        return function(backend, *arguments)
                    except NoTileFitsError as error:
                        _faults[kernels] = str(error)
            reason = _faults.get(kernels, "it must run once before a CUDA graph captures it")
            if request == ANY_GPU and kernels in _faults:
                _warn_once(f"uavkernels passes over its {backend} back end on {device}: {reason}")
        if request == backend:
            raise BackendError(f"the {backend} back end was asked for, but {reason}")
    _warn_if_no_backend_is_installed(device)
    return None


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _find_fault(
    operation: Operation, backend: str, route: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    inputs = self_check.probes_by_route(operation, backend, dtype)[route]
    try:
        self_check.check(operation, backend, device, inputs, Trial())
    except self_check.MismatchError as error:
        return (
            f"the {route} kernels of {operation.name} failed their self-check in {dtype}: "
            f"{error}; please report this, with the output of `uavkernels info --check`"
        )
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernels, which a later call checks again.
    except Exception as error:  # A compiler or driver can fail in any way.
        return self_check.describe(error)
    return None


def _warn_if_no_backend_is_installed(device: torch.device) -> None:
    reasons = [reason for name in GPU_BACKENDS if (reason := why_absent(name, device))]
    if len(reasons) == len(GPU_BACKENDS):
        _warn_once(f"uavkernels runs its slow reference on {device}: {', and '.join(reasons)}")


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)
