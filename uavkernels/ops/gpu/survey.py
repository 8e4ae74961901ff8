"""The self-checks of a whole op: a call along each of its routes, on every tile configuration."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from uavkernels.ops.gpu import self_check
from uavkernels.ops.gpu.operation import Operation

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class RouteResult(NamedTuple):
    route: str
    configurations: int
    fault: str | None


def example_calls(operation: Operation, dtype: torch.dtype) -> list[Sequence[Any]]:
    """Return a call for each of the op's main routes, on tensors that have no data."""
    data, exact = (partial(torch.empty, dtype=kind, device="meta") for kind in (dtype, torch.float))
    return operation.gpu.examples(data, exact)


def survey(
    operation: Operation, backend: str, device: torch.device, dtype: torch.dtype
) -> Iterator[RouteResult]:
    """Check each route of an op, also those that only deterministic mode takes."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    seen, with_backward = set(), operation.fake_backward is not None
    try:
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            for call in example_calls(operation, dtype):
                subject = self_check.Subject.of(
                    operation, backend, device, call, with_backward, every_tile=True
                )
                if (route := subject.route) in seen:
                    continue
                seen.add(route)
                try:
                    count = self_check.check(subject, call)
                except Exception as error:  # A compiler or driver can fail in any way.
                    yield RouteResult(route, 0, self_check.describe(error))
                else:
                    yield RouteResult(route, count, None)
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)
