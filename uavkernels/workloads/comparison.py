"""A quick comparison of a CPU kernel with plain PyTorch, for the demo."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from uavkernels.timing import medians_in_turn, warm_seconds
from uavkernels.workloads.workload import Workload


class Measurement(NamedTuple):
    error: float
    seconds: float


def compare_with_pytorch(workload: Workload, rounds: int = 5) -> tuple[Measurement, Measurement]:
    """Measure our kernel's forward pass and the published formula's, each on its best layout."""
    functions = workload.on("cpu"), workload.published
    layouts = [workload.inputs(channels_last) for channels_last in (True, False)]
    calls = [partial(function, *inputs) for function in functions for inputs in layouts]
    seconds = medians_in_turn([partial(warm_seconds, call) for call in calls], rounds)
    exact = workload.exact(layouts[1])
    ours = Measurement(relative_error(calls[0](), exact), min(seconds[:2]))
    return ours, Measurement(relative_error(calls[2](), exact), min(seconds[2:]))


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.detach() - exact).abs().max() / exact.abs().max().clamp(min=1e-30))
