"""Each op on each back end beside its rivals. Pick cases with `-k`."""

import itertools

import pytest

from uavkernels.workloads import other_workloads, workloads
from uavkernels.workloads.measuring import backends_for, measure

from .devices import bench_for, dtype_for
from .rounds import as_id, on_our_clock, record_op


def cases():
    for area in ("papers", "tenfold"):
        every = workloads(area == "tenfold") + other_workloads(area == "tenfold")
        for workload, place in itertools.product(every, ("cpu", "gpu")):
            name = as_id(f"{place}-{workload.op}-{workload.case}-{area}")
            marks = [pytest.mark.gpu] if place == "gpu" else []
            yield pytest.param(workload, place == "gpu", area, id=name, marks=marks)


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize(("workload", "on_gpu", "area"), list(cases()))
@on_our_clock
def test_op(benchmark, pytestconfig, workload, on_gpu, area, direction):
    bench = bench_for(on_gpu, pytestconfig)
    if backends_for(workload, bench.device) == ["reference"]:
        pytest.skip("no back end here has kernels for it")
    result = measure(
        workload,
        bench,
        batch=pytestconfig.getoption("--batch") or bench.batch,
        dtype=dtype_for(bench, pytestconfig),
        backward=direction == "with_backward",
        compiled=not pytestconfig.getoption("--no-compile"),
    )
    record_op(benchmark, result, area)
