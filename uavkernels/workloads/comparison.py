"""A quick comparison of a CPU kernel with plain PyTorch, for the demo."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from uavkernels.workloads import Workload


class Measurement(NamedTuple):
    error: float
    seconds: float


def compare_with_pytorch(workload: Workload, rounds: int = 5) -> tuple[Measurement, Measurement]:
    """Our kernel's forward pass, then the published formula's, each on its faster layout."""
    functions = workload.on("cpu"), workload.published
    layouts = [workload.inputs(channels_last) for channels_last in (True, False)]
    calls = [partial(function, *inputs) for function in functions for inputs in layouts]
    seconds = _median_seconds(calls, rounds)
    exact = workload.exact(layouts[1])
    ours = Measurement(relative_error(calls[0](), exact), min(seconds[:2]))
    return ours, Measurement(relative_error(calls[2](), exact), min(seconds[2:]))


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.detach() - exact).abs().max() / exact.abs().max())


def _median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Times the calls in turn, so that a noisy moment slows them all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, samples, strict=True):
            call()  # Warms the caches and the allocator, which the previous rival disturbed.
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]
