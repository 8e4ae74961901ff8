"""Runs a call on the first GPU back end whose kernels have passed their self-check."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uavkernels.errors import BackendError, FallbackWarning
from uavkernels.ops.constants import is_capturing
from uavkernels.ops.gpu import self_check
from uavkernels.ops.gpu.availability import ANY_GPU, GPU_BACKENDS, why_absent
from uavkernels.ops.gpu.operation import Operation
from uavkernels.ops.gpu.precision import allows_tf32
from uavkernels.ops.gpu.script import Script, describe
from uavkernels.ops.gpu.trial import NoTileFitsError, current

# A call with a smaller first tensor takes a few microseconds on any tile.
LEAST_TUNED_ELEMENTS = 2**18
MOST_SCRIPTS = 8192  # Each takes a few kilobytes. At this many, all are dropped and made anew.
_UNCHECKED = "a call must run once before a CUDA graph captures it"

# For each check that has been made: the fault that it found, or None.
_faults: dict[self_check.Subject, str | None] = {}
# For each kind of call that has run: its steps, on the back end that was chosen for it.
_scripts: dict[tuple[Any, ...], Script] = {}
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
    result = _run(operation, request, False, inputs)
    return operation.formula_forward(*inputs) if result is None else result


def backward(operation: Operation, request: str, *arguments: Any) -> list[Tensor]:
    result = _run(operation, request, True, arguments)
    return operation.formula_backward(*arguments) if result is None else result


def _run(operation: Operation, request: str, is_backward: bool, arguments: Sequence[Any]) -> Any:
    """Run the call on the first back end that works. Return None to leave it to the formula."""
    device = arguments[0].get_device()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    kind = [operation, request, is_backward, device, is_deterministic, allows_tf32()]
    tensors: list[Tensor] = []
    describe(arguments, kind, tensors)
    with torch.cuda.device(device):
        if current.trial is None and (script := _scripts.get(tuple(kind))) is not None:
            return script.run(tensors)
        script, result = _run_first_time(operation, request, is_backward, arguments, tensors)
        # What runs in a check or a capture is not what a later call should run.
        if script is not None and current.trial is None and not is_capturing(tensors[0].device):
            if len(_scripts) >= MOST_SCRIPTS:
                _scripts.clear()
            _scripts[tuple(kind)] = script
        return result


def _run_first_time(
    operation: Operation,
    request: str,
    is_backward: bool,
    arguments: Sequence[Any],
    tensors: list[Tensor],
) -> tuple[Script | None, Any]:
    """Choose a back end, and return its script and the call's result. With none, both are None."""
    inputs = arguments[1 : 1 + operation.input_count] if is_backward else arguments
    function = operation.gpu.backward if is_backward else operation.gpu.forward
    main = inputs[0]
    # Tiles decide the order of sums, and timings differ from one process to the next.
    is_large = main.is_cuda and main.numel() >= LEAST_TUNED_ELEMENTS
    current.is_tuned = is_large and not torch.are_deterministic_algorithms_enabled()
    for backend in installed(request, operation.gpu.BACKENDS, main.device):
        subject = self_check.Subject.of(
            operation, backend, main.device, inputs, is_backward, current.is_tuned
        )
        reason = None if current.trial is not None else _fault_of(subject, inputs)
        if reason is None:
            script = Script(partial(function, backend), arguments)
            try:
                return script, script.run(tensors)
            except NoTileFitsError as error:
                if current.trial is not None:
                    raise
                reason = _faults[subject] = str(error)
        if request == backend:
            raise BackendError(f"the {backend} back end was asked for, but {reason}")
        _warn_once(f"uavkernels passes over its {backend} back end on {main.device}: {reason}")
    return None, None


def _fault_of(subject: self_check.Subject, inputs: Sequence[Any]) -> str | None:
    """Return why these kernels must not run, or None. They are checked the first time."""
    if subject not in _faults and not is_capturing(subject.device):
        # The check of a backward pass runs the forward too, and would only find its fault again.
        of_forward = _faults.get(subject._replace(with_backward=False))
        _faults[subject] = of_forward or _find_fault(subject, inputs)
    return _faults.get(subject, _UNCHECKED)


def _find_fault(subject: self_check.Subject, inputs: Sequence[Any]) -> str | None:
    try:
        self_check.check(subject, inputs)
    except self_check.MismatchError as error:
        return (
            f"{subject} failed its self-check: {error}; "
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
