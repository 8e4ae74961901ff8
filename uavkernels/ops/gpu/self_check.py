"""Compares GPU kernels with the float64 reference on the CPU, on small inputs."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from uavkernels.ops.constants import run_on_new_thread
from uavkernels.ops.gpu.operation import Operation, tensors_of
from uavkernels.ops.gpu.precision import allows_tf32
from uavkernels.ops.gpu.trial import Trial, current
from uavkernels.ops.torch_internals import tree_map_only

# Takes a tensor and a shape, and gives normal numbers on the CPU in that tensor's type.
Draw = Callable[..., Tensor]

# As a share of a result's largest element: well above rounding, and well below a lost term.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 1e-2
QUIET_SECONDS = 0.5  # A check that takes longer is compiling, and says so.


class MismatchError(Exception):
    """A kernel's result is not the reference's."""


class Subject(NamedTuple):
    """Names the kernels that one check covers. Calls with the same subject run the same ones."""

    operation: Operation
    backend: str
    device: torch.device
    route: str
    # A kernel is compiled anew for each tensor's type, and for each that is absent.
    types: tuple[torch.dtype | None, ...]
    with_backward: bool
    every_tile: bool

    @classmethod
    def of(
        cls,
        operation: Operation,
        backend: str,
        device: torch.device,
        call: Sequence[Any],
        with_backward: bool,
        every_tile: bool,
    ) -> Self:
        route = operation.gpu.route(backend, *call)
        types = tuple(each.dtype if isinstance(each, Tensor) else None for each in call)
        return cls(operation, backend, device, route, types, with_backward, every_tile)

    def __str__(self) -> str:
        return f"{self.operation.name} ({self.route}, {self.types[0]})"


def check(subject: Subject, call: Sequence[Any]) -> int:
    """Check the kernels that such a call runs, and return on how many tile configurations.

    Raises MismatchError, or whatever kept the kernels from running.
    """
    operation, generator = subject.operation, torch.Generator().manual_seed(0)
    op = getattr(torch.ops.uavkernels, operation.name)
    tolerance = max(_TOLERANCES[call[0].dtype], _TF32_TOLERANCE * allows_tf32())

    def draw(like: Tensor, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(like.dtype)

    def compare() -> int:
        probe, grad = operation.gpu.probe(draw, *call), None
        if subject.with_backward:
            grad = tensors_of([operation.fake_forward(*probe)])[0]  # It has the output's layout.
            grad.copy_(draw(grad, *grad.shape))
        exact = _results(operation.formula, probe, grad, Tensor.double)
        trial = current.trial = Trial()
        while trial.configuration < (trial.configurations if subject.every_tile else 1):
            found = _results(
                partial(op, subject.backend), probe, grad, lambda t: t.to(subject.device)
            )
            for index, (ours, wanted) in enumerate(zip(found, exact, strict=True)):
                error = float((ours.cpu() - wanted).abs().max() / wanted.abs().max().clamp(min=1))
                if not error <= tolerance:
                    what = f"the gradient of input {index}" if index else "the output"
                    raise MismatchError(
                        f"on tile {trial.configuration + 1}, {what} is off by {error:.1e}"
                    )
            trial.configuration += 1
        return trial.configuration

    with _telling_if_slow(subject):
        return run_on_new_thread(compare)


@contextmanager
def _telling_if_slow(subject: Subject) -> Iterator[None]:
    what = f"the backward pass of {subject}" if subject.with_backward else subject
    message = f"uavkernels: compiling and checking {what} on {subject.device}"
    timer = threading.Timer(QUIET_SECONDS, partial(print, message, file=sys.stderr))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _results(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    grad: Tensor | None,
    move: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Return the output and, if it is given a gradient, those of the inputs."""
    moved = tree_map_only(
        Tensor, lambda t: move(t).detach().requires_grad_(grad is not None), inputs
    )
    out = tensors_of([function(*moved)])[0]
    if grad is None:
        return [out]
    # The caller may be autograd's own thread for this device, and is waiting for this one.
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, tensors_of(moved), move(grad))]


def describe(error: Exception) -> str:
    """Return an error's last line, because Triton's quote source code before the cause."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
