"""Each op on shapes, layouts and batches that nobody tuned it to, beside plain PyTorch on a CPU."""

import random
from dataclasses import replace

import pytest

from uavkernels.workloads import rounds
from uavkernels.workloads.measuring import LAYOUTS, measure
from uavkernels.workloads.own_shapes import KINDS, make_workload

from .devices import bench_for, dtype_for
from .rounds import as_id, on_our_clock, record_op

DRAWS_FOR_AN_OP, MOST_NUMBERS, MOST_PRODUCTS = 8, 10**7, 4 * 10**9
SECONDS_FOR_A_CASE = 0.5  # There are about 200, and all should take about three minutes.
LAST, PLANAR = LAYOUTS

# The kinds of shape that are hardest for kernels that vectorise across channels.
HARD_CASES = [
    *(
        (op, (1, channels, 256, 256), layout, {})
        for op in ("fft-attention", "grid-sample")
        for channels in (1, 2, 3, 4)
        for layout in LAYOUTS
    ),
    *(("grid-sample", (1, 64, 80, 80), layout, {"groups": 16}) for layout in LAYOUTS),
    ("depthwise", (1, 3, 320, 320), LAST, {"kernels": [(5, 5)]}),
    *(("depthwise", (16, 64, 56, 56), layout, {"kernels": [(3, 3)]}) for layout in LAYOUTS),
    ("depthwise", (8, 768, 7, 7), PLANAR, {"kernels": [(7, 7)]}),
    ("depthwise", (16, 512, 7, 7), PLANAR, {"kernels": [(3, 3)]}),
    ("depthwise", (8, 384, 14, 14), PLANAR, {"kernels": [(3, 3)]}),
    ("depthwise", (4, 64, 56, 56), LAST, {"kernels": [(1, 11)]}),
    ("depthwise", (4, 64, 56, 56), LAST, {"kernels": [(21, 1)]}),
    ("depthwise", (1, 32, 160, 160), LAST, {"kernels": [(5, 5)]}),
    ("attention", (8, 1, 8, 64), PLANAR, {"keys": 2048}),
    ("attention", (1, 400, 1, 416), PLANAR, {}),
    *(
        ("convolution", shape, layout, options)
        for shape, options in [
            ((1, 3, 224, 224), {"kernels": [(7, 7)], "outputs": 64, "stride": 2}),
            ((1, 512, 7, 7), {"kernels": [(3, 3)]}),
            ((1, 256, 14, 14), {"kernels": [(3, 3)]}),
            ((1, 2048, 1, 1), {"kernels": [(1, 1)], "outputs": 1024}),
        ]
        for layout in LAYOUTS
    ),
]


def draw_case(op, rng):
    """Return a shape and options for the op."""
    batch = rng.choice([1, 1, 2, 3, 8, 16])
    channels = rng.choice([2, 5, 8, 12, 24, 40, 64, 100, 192, 320, 768])
    side = rng.choice([7, 10, 14, 20, 33, 56, 75, 128, 200])
    size = side, rng.choice([side, side + 1, side * 16 // 9])
    count, heads = rng.choice([1, 49, 100, 197, 300, 900]), rng.choice([1, 3, 4, 8, 12])
    width = rng.choice([8, 13, 24, 32, 64, 80])
    map_shape, token_shape = (batch, channels, *size), (batch, count, heads * width)
    kernels = [(3, 3), (5, 5), (7, 7), (9, 9), (13, 13), (31, 31), (1, 7), (7, 1), (5, 21)]
    depthwise = {"kernels": rng.sample(kernels, rng.choice([1, 1, 2, 3]))}
    depthwise["dilations"] = [rng.choice([1, 1, 1, 2]) for _ in depthwise["kernels"]]
    groups = rng.choice([groups for groups in (1, 2, 4, 8) if channels % groups == 0])
    convolution = {"kernels": [rng.choice([(1, 1), (3, 3), (5, 5)])], "stride": rng.choice([1, 2])}
    convolution["outputs"] = rng.choice([3, 16, 48, 128, 256])
    levels = [tuple(-(-side // 2**level) for side in size) for level in range(rng.randint(1, 4))]
    sampling = {"levels": levels, "points": [rng.choice([1, 2, 4, 8])]}
    return {
        "depthwise": (map_shape, depthwise),
        "fft-attention": (map_shape, {"per_channel": rng.random() < 0.25}),
        "grid-sample": (map_shape, {"groups": groups}),
        "convolution": (map_shape, convolution),
        "deformable-attention": ((batch, count, heads, width), sampling),
        "attention": ((batch, count, heads, width), {"keys": rng.choice([count, 77, 1024])}),
        "sliced-attention": (token_shape, {"heads": heads, "full_width": 1024}),
        "sliced-linear": (token_shape, {"outputs": channels, "full_width": 1024}),
        "sliced-layer-norm": (token_shape, {"full_width": 1024}),
    }[op]


def drawn_cases(op):
    rng, cases = random.Random(op), []  # Each op has its own seed, so a new op moves no other.
    while len(cases) < DRAWS_FOR_AN_OP:
        shape, options = draw_case(op, rng)
        workload, batch = make_workload(op, shape, options), shape[0]
        if batch * workload.numbers <= MOST_NUMBERS and batch * workload.products <= MOST_PRODUCTS:
            cases.append((op, shape, rng.choice(LAYOUTS), options))
    return cases


def parameters():
    drawn = [case for op in KINDS for case in drawn_cases(op)]
    for origin, cases in (("hard", HARD_CASES), ("drawn", drawn)):
        for op, shape, layout, options in cases:
            workload = make_workload(op, shape, options)
            case = f"{workload.case}, batch {shape[0]}"
            if workload.has_layouts:
                case += f", {layout}"
            name = as_id(f"{origin}-{workload.op}-{case}")
            yield pytest.param(replace(workload, case=case), shape[0], layout, id=name)


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize(("workload", "batch", "layout"), list(parameters()))
@on_our_clock
def test_sweep(benchmark, pytestconfig, monkeypatch, workload, batch, layout, direction):
    monkeypatch.setattr(rounds, "SECONDS_FOR_A_CASE", SECONDS_FOR_A_CASE)
    bench = bench_for(False, pytestconfig)
    dtype, backward = dtype_for(bench, pytestconfig), direction == "with_backward"
    result = measure(workload, bench, batch=batch, dtype=dtype, layout=layout, backward=backward)
    record_op(benchmark, result, "sweep")
