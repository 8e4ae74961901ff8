"""Each op beside its reference, on the papers' shapes. Pick cases with `-k`."""

import functools

import pytest
import torch

from uavkernels.allocator import keep_freed_memory
from uavkernels.workloads import WORKLOADS
from uavkernels.workloads.comparison import relative_error


def cases():
    for workload in WORKLOADS:
        for layout in ["channels_last", "contiguous"] if workload.has_layouts else ["contiguous"]:
            for rival in ["cpu", "reference", "published"]:
                name = f"{workload.op}-{workload.case}-{layout}-{rival}"
                yield pytest.param(
                    workload, layout, rival, id=name.replace(", ", "-").replace(" ", "_")
                )


@functools.cache
def exact(workload):
    return workload.exact(workload.inputs(False))


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize(("workload", "layout", "rival"), list(cases()))
@pytest.mark.benchmark(max_time=0.3, min_rounds=5)
def test_op(benchmark, workload, layout, rival, direction):
    keep_freed_memory()
    function = workload.published if rival == "published" else workload.on(rival)
    inputs = workload.inputs(layout == "channels_last")
    out = function(*inputs)
    assert relative_error(out, exact(workload)) < 1e-4

    benchmark.group = f"{workload.op}: {workload.case}, {layout}, {direction}"
    benchmark.name = rival
    if direction == "forward":
        benchmark(function, *inputs)
    else:
        grad = torch.randn_like(out)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        benchmark(lambda: torch.autograd.grad(function(*inputs), inputs, grad))
