"""Every self-check, over every tile configuration."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from uavkernels.ops.gpu import self_check
from uavkernels.ops.gpu.operation import Operation
from uavkernels.ops.gpu.trial import Trial

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Finding(NamedTuple):
    route: str
    configurations: int
    fault: str | None


def survey(
    operation: Operation, backend: str, device: torch.device, dtype: torch.dtype
) -> Iterator[Finding]:
    """Checks each route. Some are taken only in deterministic mode, so it switches that too."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    seen = set()
    try:
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            for route, inputs in self_check.probes_by_route(operation, backend, dtype).items():
                if route not in seen:
                    seen.add(route)
                    yield Finding(route, *_check_each_tile(operation, backend, device, inputs))
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def _check_each_tile(
    operation: Operation, backend: str, device: torch.device, inputs: Sequence[Any]
) -> tuple[int, str | None]:
    trial = Trial()
    while trial.configuration < trial.configurations:
        try:
            self_check.check(operation, backend, device, inputs, trial)
        except Exception as error:  # A compiler or driver can fail in any way.
            fault = f"configuration {trial.configuration + 1}: {self_check.describe(error)}"
            return trial.configurations, fault
        trial.configuration += 1
    return trial.configurations, None
