"""Runs a fused network from its plan, and in PyTorch whenever a plan would miss something."""

import threading
import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch

from uavkernels.errors import FallbackWarning, InputError
from uavkernels.models.deploy.devices import choose_dtype
from uavkernels.models.deploy.plan.compiled import Plan
from uavkernels.models.deploy.plan.recording import PlanError
from uavkernels.models.deploy.plan.steps import Pair
from uavkernels.models.deploy.torch_runner import TorchRunner
from uavkernels.models.networks.base import DetectionModel
from uavkernels.ops import extension
from uavkernels.ops.dispatch import requested
from uavkernels.ops.torch_internals import forward_hook_tables, has_global_forward_hooks
from uavkernels.runtime.card import ModelCard
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions

# The plans that were used longest ago are dropped while there are more than this many, or while
# their constants are larger than this. A few always stay, for the passes over one frame.
MOST_PLANS, MOST_BYTES, FEWEST_PLANS = 48, 2**28, 6
# Making a plan costs about what it saves in this many calls.
CALLS_FOR_A_PLAN = 3


def why_no_plan(fused: DetectionModel, precision: str | None = None) -> str | None:
    """Return the reason why a network cannot have a plan, or None if it can."""
    weight = next(fused.parameters())
    if not weight.is_cpu:
        return f"it runs on a CPU, not on {weight.device}"
    if weight.dtype != torch.float32 or choose_dtype(precision or "float32") != torch.float32:
        return "it computes in float32 only"
    return extension.load_error


def _ops_run_as_usual() -> bool:
    """Return whether this thread's ops run on our CPU kernels, in the tensors' own precision."""
    return requested() in (None, "cpu") and not torch.is_autocast_enabled("cpu")


def try_to_plan(fused: DetectionModel, size: Pair, sibling: Plan | None = None) -> Plan | None:
    """Return a network's plan for images of one size, or None if it is to run in PyTorch."""
    if why_no_plan(fused) is not None or not _ops_run_as_usual():
        return None
    try:
        return Plan(fused, size, sibling)
    except PlanError as error:
        message = f"the model runs in PyTorch, which is slower, because {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None


class PlanRunner(Runner):
    """Makes a plan for each input size, and replays it for any batch.

    The first few sizes get theirs at once, so that the same pixels give the very same results.
    Further sizes must recur first, as photos that each have another size would not repay a plan.
    """

    def __init__(self, fused: DetectionModel, card: ModelCard, options: RunnerOptions) -> None:
        if (reason := why_no_plan(fused, options.precision)) is not None:
            raise InputError(f"the plan runner cannot be used: {reason}")
        if options.compile:
            raise InputError('a plan is not compiled; for torch.compile, use the "torch" runner')
        self.card = card
        self._fused, self._options, self._hooks = fused, options, forward_hook_tables(fused)
        self._eager = TorchRunner(fused, card, options)
        self._lock = threading.Lock()
        self._plans: dict[Pair, Plan | None] = {}  # The one that was used last comes last.
        self._calls_without_plan: Counter[Pair] = Counter()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return PlanRunner, (self._fused, self.card, self._options)  # A copy makes its own plan.

    def run(self, pixels: np.ndarray) -> Outputs:
        # A replay calls no hooks.
        has_hooks = has_global_forward_hooks() or any(self._hooks)
        if has_hooks or not _ops_run_as_usual():
            return self._eager.run(pixels)
        with self._lock:
            plan = self._plan_for((pixels.shape[1], pixels.shape[2]))
        return self._eager.run(pixels) if plan is None else Outputs(*plan(pixels))

    def _plan_for(self, size: Pair) -> Plan | None:
        if size in self._plans:
            self._plans[size] = self._plans.pop(size)
            return self._plans[size]
        if len(self._plans) >= FEWEST_PLANS:
            self._calls_without_plan[size] += 1
            if self._calls_without_plan[size] <= CALLS_FOR_A_PLAN:
                return None
            del self._calls_without_plan[size]
        sibling = next(filter(None, self._plans.values()), None)
        self._plans[size] = try_to_plan(self._fused, size, sibling)
        while len(self._plans) > FEWEST_PLANS and self._holds_too_much():
            del self._plans[next(iter(self._plans))]
        return self._plans[size]

    def _holds_too_much(self) -> bool:
        held = sum(plan.constant_bytes for plan in self._plans.values() if plan is not None)
        return len(self._plans) > MOST_PLANS or held > MOST_BYTES
