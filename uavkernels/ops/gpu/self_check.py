"""Compares GPU kernels with the float64 reference on the CPU, on small inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from uavkernels.ops.constants import in_isolation
from uavkernels.ops.gpu.operation import Operation, tensors_of
from uavkernels.ops.gpu.precision import allows_tf32
from uavkernels.ops.gpu.trial import Trial, current

Draw = Callable[..., Tensor]  # Takes a shape, and gives normal float32 numbers.

# As a share of a result's largest element: well above rounding, and well below a lost term.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 1e-2


class MismatchError(Exception):
    """A kernel's result is not the reference's."""


def _drawer() -> Draw:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


def probes_by_route(
    operation: Operation, backend: str, dtype: torch.dtype
) -> dict[str, Sequence[Any]]:
    probes = in_isolation(lambda: operation.gpu.probes(_drawer(), dtype))
    return {operation.gpu.route(backend, *inputs): inputs for inputs in reversed(probes)}


def check(
    operation: Operation, backend: str, device: torch.device, inputs: Sequence[Any], trial: Trial
) -> None:
    """Raises MismatchError, or whatever kept the kernels from running."""
    op = getattr(torch.ops.uavkernels, operation.name)
    dtype = inputs[0].dtype
    tolerance = max(_TOLERANCES[dtype], _TF32_TOLERANCE * allows_tf32())

    def results(function: Callable[..., Any], move: Callable[[Tensor], Tensor]) -> list[Tensor]:
        moved = tree_map_only(Tensor, lambda t: move(t).detach().requires_grad_(), inputs)
        out = tensors_of([function(*moved)])[0]
        grad = _drawer()(*out.shape).to(dtype).to(out)
        return [out.detach(), *torch.autograd.grad(out, tensors_of(moved), grad)]

    def compare() -> None:
        current.trial = trial
        # The caller may be autograd's own thread for this device, and is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            found = results(lambda *moved: op(backend, *moved), lambda t: t.to(device))
            exact = results(operation.formula, Tensor.double)
        for index, (ours, wanted) in enumerate(zip(found, exact, strict=True)):
            error = float((ours.cpu() - wanted).abs().max() / wanted.abs().max())
            if not error <= tolerance:
                what = f"the gradient of input {index}" if index else "the output"
                raise MismatchError(f"{what} is off by {error:.1e} of its largest element")

    in_isolation(compare)


def describe(error: Exception) -> str:
    """Triton's errors quote source code first, and end on the cause."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else type(error).__name__
