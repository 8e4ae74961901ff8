"""Each op on each back end beside its rivals. Pick cases with `-k`."""

import functools
import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from uavkernels.ops.flops import FORMULAS
from uavkernels.ops.gpu.availability import GPU_BACKENDS, why_absent
from uavkernels.workloads import workloads
from uavkernels.workloads.comparison import relative_error

from .devices import bench_for
from .rounds import fastest, on_our_clock, time_in_turn

WITH_CUDA_KERNELS = ("multi_kernel_depthwise", "deformable_grid", "multi_scale_deformable")


def cases():
    for area in ("papers", "tenfold"):
        for workload, place in itertools.product(workloads(area == "tenfold"), ("cpu", "gpu")):
            name = f"{place}-{workload.op}-{workload.case}-{area}"
            marks = [pytest.mark.gpu] if place == "gpu" else []
            name = name.replace(", ", "-").replace(" ", "_")
            yield pytest.param(workload, place == "gpu", area, id=name, marks=marks)


def backends(workload, bench):
    if bench.device.type == "cpu":
        return ["cpu"]
    names = GPU_BACKENDS if workload.op.startswith(WITH_CUDA_KERNELS) else ["triton"]
    return [name for name in names if not why_absent(name, bench.device)]


def formula_of(workload):
    """For float64, in which the shortcuts are far quicker than the reference."""
    return workload.by_hand[-1] if workload.by_hand else workload.on("reference")


@functools.lru_cache(1)
def inputs_and_result(workload, bench):
    """The inputs in each layout, the float64 result, and a gradient for it."""
    layouts = (True, False) if workload.has_layouts else (False,)
    inputs = [workload.inputs(layout, bench.batch, bench.dtype, bench.device) for layout in layouts]
    exact = formula_of(workload)(*(tensor.double() for tensor in inputs[-1]))
    return inputs, exact, torch.randn_like(exact).to(bench.dtype)


@functools.lru_cache(1)
def exact_gradients(workload, bench):
    layouts, _, upstream = inputs_and_result(workload, bench)
    inputs = [tensor.double().requires_grad_() for tensor in layouts[-1]]
    return torch.autograd.grad(formula_of(workload)(*inputs), inputs, upstream.double())


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize(("workload", "on_gpu", "area"), list(cases()))
@on_our_clock
def test_op(benchmark, request, workload, on_gpu, area, direction):
    bench = bench_for(on_gpu, request.config)
    if not (names := backends(workload, bench)):
        pytest.skip("no back end here has kernels for it")
    layouts, exact, upstream = inputs_and_result(workload, bench)

    @functools.cache
    def checked_call(function, layout):
        inputs = [t.detach().requires_grad_(direction != "forward") for t in layouts[layout]]
        out = function(*inputs)
        assert relative_error(out, exact) < bench.tolerance
        if direction == "forward":
            return lambda: function(*inputs)
        grad = torch.empty_like(out).copy_(upstream)
        found = torch.autograd.grad(out, inputs, grad)
        for gradient, wanted in zip(found, exact_gradients(workload, bench), strict=True):
            # By the norm: among millions of elements, some sit where a derivative jumps.
            assert (gradient - wanted).norm() <= max(1e-2, 2 * bench.tolerance) * wanted.norm()
        return lambda: torch.autograd.grad(function(*inputs), inputs, grad)

    timer = functools.cache(lambda key: bench.timer(checked_call(*key)))

    def best_of(functions, among=None, *keys):
        """Each function on each layout, and any more: the fastest, as (function, layout)."""
        keys = [*itertools.product(functions, among or range(len(layouts))), *keys]
        return fastest({key: timer(key) for key in keys})

    with bench.stream():
        chosen = {name: best_of([workload.on(name)]) for name in names}
        chosen["published"] = published = best_of([workload.published])
        chosen["best"] = best_of(workload.by_hand, None, published)
        if not request.config.getoption("--no-compile"):
            torch.compiler.reset()
            # For attention that is torch's fused kernel, as its compiler's users would write it.
            source = workload.by_hand[0] if "sliced" in workload.op else workload.published
            compiled = torch.compile(source, dynamic=False)
            chosen["compiled"] = best_of([compiled], None if on_gpu else [published[1]])
        ours, others = chosen[names[0]], {n: k for n, k in chosen.items() if n != names[0]}
        seconds = time_in_turn(benchmark, timer(ours), {n: timer(k) for n, k in others.items()})
        peak_bytes = bench.peak_bytes(checked_call(*ours))

    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        workload.on(names[0])(*layouts[0])
    passes = 1 if direction == "forward" else 3
    moved = sum(tensor.nbytes for tensor in layouts[0]) * passes
    moved += exact.numel() * bench.dtype.itemsize * min(passes, 2)
    flops, (most_flops, most_bytes) = passes * counter.get_total_flops(), bench.ceilings
    benchmark.group, benchmark.name = f"{names[0]}, {area}, {direction}", workload.case
    benchmark.extra_info |= {
        "op": workload.op,
        "case": workload.case,
        "area": area,
        "direction": direction,
        "backend": names[0],
        "is_cpu": names == ["cpu"],
        "hardware": f"{bench.name}: {most_flops / 1e9:,.0f} GFLOP/s, {most_bytes / 1e9:,.0f} GB/s",
        "seconds": seconds,
        "flops": flops,
        "bytes": moved,
        "least_seconds": max(flops / most_flops, moved / most_bytes),
        "peak_bytes": peak_bytes,
    }
