"""Runs a call on the first GPU back end whose kernels have passed their self-check."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uavkernels.errors import BackendError, FallbackWarning
from uavkernels.ops.constants import is_capturing
from uavkernels.ops.gpu import self_check
from uavkernels.ops.gpu.availability import ANY_GPU, GPU_BACKENDS, why_absent
from uavkernels.ops.gpu.operation import Operation
from uavkernels.ops.gpu.trial import NoTileFitsError, current

# A call with a smaller first tensor takes a few microseconds on any tile.
LEAST_TUNED_ELEMENTS = 2**18
_UNCHECKED = "a call must run once before a CUDA graph captures it"

# For each op, back end, route, device, type, and tuned or not: its fault, or None if it has none.
_faults: dict[tuple[Any, ...], str | None] = {}
_warned: set[str] = set()


def installed(request: str, backends: Sequence[str], device: torch.device) -> list[str]:
    """Return those of an op's back ends that the request allows and that are installed."""
    if request == "reference":
        return []
    if request != ANY_GPU:
        if reason := why_absent(request, device):
            raise BackendError(f"the {request} back end was asked for, but {reason}")
        return [request] if request in backends else []
    reasons = {name: why_absent(name, device) for name in GPU_BACKENDS}
    if all(reasons.values()):
        why = ", and ".join(map(str, reasons.values()))
        _warn_once(f"uavkernels runs its slow reference on {device}: {why}")
    return [name for name in backends if not reasons[name]]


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
    """Run the call on the first back end that works. Return None to leave it to the formula."""
    main = inputs[0]
    device = main.device
    # Tiles decide the order of sums, and timings differ from one process to the next.
    is_large = main.is_cuda and main.numel() >= LEAST_TUNED_ELEMENTS
    current.is_tuned = is_large and not torch.are_deterministic_algorithms_enabled()
    with torch.cuda.device(main.get_device()):
        for backend in installed(request, operation.gpu.BACKENDS, device):
            if current.trial is not None:
                return function(backend, *arguments)
            route = operation.gpu.route(backend, *inputs)
            key = operation, backend, route, device, main.dtype, current.is_tuned
            if key not in _faults and not is_capturing(device):
                _faults[key] = _find_fault(operation, backend, route, inputs)
            reason = _faults.get(key, _UNCHECKED)
            if reason is None:
                try:
                    return function(backend, *arguments)
                except NoTileFitsError as error:
                    reason = _faults[key] = str(error)
            if request == backend:
                raise BackendError(f"the {backend} back end was asked for, but {reason}")
            _warn_once(f"uavkernels passes over its {backend} back end on {device}: {reason}")
    return None


def _find_fault(
    operation: Operation, backend: str, route: str, inputs: Sequence[Any]
) -> str | None:
    try:
        self_check.check(operation, backend, inputs[0].device, inputs, current.is_tuned)
    except self_check.MismatchError as error:
        return (
            f"{operation.name} ({route}, {inputs[0].dtype}) failed its self-check: {error}; "
            "please report this, with the output of `uavkernels info --check`"
        )
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernels, which a later call checks again.
    except Exception as error:  # A compiler or driver can fail in any way.
        return self_check.describe(error)
    return None


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)
