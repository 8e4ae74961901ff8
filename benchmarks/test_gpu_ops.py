"""Each op on a GPU in bfloat16 at batch 8, beside its published formula, eager and compiled."""

import functools

import pytest
import torch

from uavkernels.ops.gpu.availability import GPU_BACKENDS, why_absent
from uavkernels.workloads import GPU_WORKLOADS
from uavkernels.workloads.comparison import relative_error

from .gpu_timing import (
    DEVICE,
    HAS_GPU,
    on_device_clock,
    skip_without_gpu,
    time_replays,
    wall_seconds,
)

pytestmark = pytest.mark.gpu

BATCH, DTYPE = (8, torch.bfloat16) if HAS_GPU else (1, torch.float32)
WITH_CUDA_KERNELS = ("multi_kernel_depthwise", "deformable_grid", "multi_scale_deformable")


def cases():
    for workload in GPU_WORKLOADS:
        ours = GPU_BACKENDS if workload.op.startswith(WITH_CUDA_KERNELS) else ["triton"]
        for layout in ["channels_last", "contiguous"] if workload.has_layouts else ["contiguous"]:
            for rival in [*ours, "eager", "compiled"] if HAS_GPU else ["cpu", "eager"]:
                name = f"{workload.op}-{workload.case}-{layout}-{rival}"
                yield pytest.param(
                    workload, layout, rival, id=name.replace(", ", "-").replace(" ", "_")
                )


@functools.lru_cache(1)
def inputs_and_result(workload):
    inputs = workload.inputs(False, BATCH, DTYPE, DEVICE)
    return inputs, workload.exact(inputs)


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize(("workload", "layout", "rival"), list(cases()))
@on_device_clock
def test_gpu_op(benchmark, request, monkeypatch, workload, layout, rival, direction):
    skip_without_gpu(request.config)
    if rival in GPU_BACKENDS and (reason := why_absent(rival, DEVICE)):
        pytest.skip(reason)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    function = workload.published if rival in ("eager", "compiled") else workload.on(rival)
    if rival == "compiled":
        torch._dynamo.reset()
        function = torch.compile(function, dynamic=False)
    benchmark.group = f"{workload.op}: {workload.case}, {direction}"
    benchmark.name = f"{rival}, {layout}"

    inputs, exact = inputs_and_result(workload)
    if layout == "channels_last":
        inputs = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in inputs]
    torch.cuda.synchronize() if HAS_GPU else None
    with torch.cuda.stream(torch.cuda.Stream() if HAS_GPU else None):
        inputs = [t.detach().requires_grad_(direction == "with_backward") for t in inputs]
        out = function(*inputs).detach()
        assert relative_error(out, exact) < 2e-2
        grad = torch.randn_like(out)

        def call():
            out = function(*inputs)
            return out if direction == "forward" else torch.autograd.grad(out, inputs, grad)

        time_replays(benchmark, call)
        benchmark.extra_info |= {
            "case": f"`{workload.op}` {workload.case}",
            "direction": direction,
            "rival": rival,
            "wall_seconds": wall_seconds(call),
        }
