"""Checks a function's result and gradients against float64, before it is timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from uavkernels.workloads.comparison import relative_error
from uavkernels.workloads.workload import Function, Workload

HALF_TOLERANCE, LEAST_GRADIENT_TOLERANCE, MOST_ERROR = 2e-2, 1e-2, 0.2


class WrongResultError(RuntimeError):
    """A function that was to be timed does not give the formula's result."""


class Checked(NamedTuple):
    call: Callable[[], object]
    error: float
    gradient_error: float


class Checker:
    """Holds one workload's float64 results, and how far from them a function may be."""

    def __init__(
        self, workload: Workload, inputs: list[Tensor], backward: bool, float32_tolerance: float
    ) -> None:
        self.backward = backward
        # In float64 the shortcuts are far quicker than the reference.
        formula = workload.by_hand[-1] if workload.by_hand else workload.on("reference")
        wide = [tensor.double().requires_grad_(backward) for tensor in inputs]
        exact, dtype = formula(*wide), inputs[0].dtype
        self.exact = exact.detach()
        if backward:
            noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(1))
            self.upstream = noise.to(exact.device, dtype)
            self.gradients = torch.autograd.grad(exact, wide, self.upstream.double())

        # Some shapes are ill-conditioned, such as positions on a very wide map. There a function
        # may be a few times as far off as the published formula.
        usual = float32_tolerance if dtype == torch.float32 else HALF_TOLERANCE
        plain = self._run(workload.published, inputs)
        self.tolerance = min(max(usual, 4 * plain.error), MOST_ERROR)
        self.gradient_tolerance = min(
            max(LEAST_GRADIENT_TOLERANCE, 2 * usual, 4 * plain.gradient_error), MOST_ERROR
        )

    def check(self, name: str, function: Function, inputs: list[Tensor]) -> Checked:
        """Return the call to time, with its errors, or raise `WrongResultError`."""
        checked = self._run(function, inputs)
        for what, error, tolerance in (
            ("result", checked.error, self.tolerance),
            ("gradient", checked.gradient_error, self.gradient_tolerance),
        ):
            if not error <= tolerance:  # NaN fails too.
                raise WrongResultError(
                    f"{name}: the {what} is off by {error:.2g} of its size, "
                    f"and {tolerance:.2g} is allowed"
                )
        return checked

    def _run(self, function: Function, given: list[Tensor]) -> Checked:
        inputs = [tensor.detach().requires_grad_(self.backward) for tensor in given]
        out = function(*inputs)
        error = relative_error(out, self.exact)
        if not self.backward:
            return Checked(lambda: function(*inputs), error, 0.0)
        grad = torch.empty_like(out).copy_(self.upstream)
        found = torch.autograd.grad(out, inputs, grad)
        # By the norm: among millions of elements, some sit where a derivative jumps. The floor is
        # for a gradient that is exactly zero, as a query's is with one key.
        floor = 1e-2 * self.upstream.double().norm()
        errors = [
            (gradient - wanted).norm() / wanted.norm().maximum(floor)
            for gradient, wanted in zip(found, self.gradients, strict=True)
        ]
        worst = float(torch.stack(errors).max())
        return Checked(lambda: torch.autograd.grad(function(*inputs), inputs, grad), error, worst)
