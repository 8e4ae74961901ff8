"""Compares GPU kernels with the float64 reference on the CPU, on small inputs."""

from collections.abc import Callable, Sequence
from typing import Any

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


class MismatchError(Exception):
    """A kernel's result is not the reference's."""


def check(
    operation: Operation, backend: str, device: torch.device, call: Sequence[Any], every_tile: bool
) -> int:
    """Check the kernels that such a call runs, and return on how many tile configurations.

    Raises MismatchError, or whatever kept the kernels from running.
    """
    op, generator = getattr(torch.ops.uavkernels, operation.name), torch.Generator().manual_seed(0)
    tolerance = max(_TOLERANCES[call[0].dtype], _TF32_TOLERANCE * allows_tf32())

    def draw(like: Tensor, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(like.dtype)

    def compare() -> int:
        probe = operation.gpu.probe(draw, *call)
        grad = draw(call[0], *tensors_of([operation.fakes[0](*probe)])[0].shape)
        exact = _results(operation.formula, probe, grad, Tensor.double)
        trial = current.trial = Trial()
        while trial.configuration < (trial.configurations if every_tile else 1):
            found = _results(
                lambda *moved: op(backend, *moved), probe, grad, lambda t: t.to(device)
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

    return run_on_new_thread(compare)


def _results(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    grad: Tensor,
    move: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    moved = tree_map_only(Tensor, lambda tensor: move(tensor).detach().requires_grad_(), inputs)
    out = tensors_of([function(*moved)])[0]
    # The caller may be autograd's own thread for this device, and is waiting for this one.
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, tensors_of(moved), move(grad))]


def describe(error: Exception) -> str:
    """Return an error's last line, because Triton's quote source code before the cause."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
