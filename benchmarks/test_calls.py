"""The host's time for one call of each op on a GPU back end, with the kernels' launches stubbed.

The tensors are tiny, because without a GPU the few torch calls among the steps really compute.
"""

import time

import pytest
import torch
import torch.nn.functional as F

import uavkernels
from uavkernels import ops
from uavkernels.ops.gpu import choice, self_check

from .devices import HAS_GPU, bench_for
from .rounds import as_id, on_our_clock, record_row

triton_launch = pytest.importorskip("uavkernels.ops.gpu.triton_launch")

CALLS, ROUNDS = 100, 20
LEVELS, POINTS = [(8, 8), (4, 4), (2, 2)], [3, 6, 3]


def depthwise(x, *parameters):
    half = len(parameters) // 2
    return ops.multi_kernel_depthwise_conv2d(x, parameters[:half], parameters[half:])


def deformable(value, locations, weights):
    return ops.multi_scale_deformable_attention(value, LEVELS, locations, weights, POINTS)


MAP = (1, 2, 8, 8)
CASES = {
    "`F.linear`, for scale": (F.linear, (8, 8), (8, 8), (8,)),
    "depthwise 7x7": (depthwise, MAP, (2, 1, 7, 7), (2,)),
    "depthwise 3+5+7": (depthwise, MAP, *((2, 1, k, k) for k in (3, 5, 7)), *[(2,)] * 3),
    "depthwise 31x31, banded": (depthwise, MAP, (2, 1, 31, 31), (2,)),
    "FFT, per channel": (ops.fft_channel_attention, MAP, (1, 2, 1, 1), (2,), (2,)),
    "FFT, full mask": (ops.fft_channel_attention, MAP, MAP, (2,), (2,)),
    "sampling": (ops.deformable_grid_sample, MAP, MAP, (1, 1, 8, 8)),
    "deformable": (deformable, (1, 84, 2, 8), (1, 5, 2, 12, 2), (1, 5, 2, 12)),
    "attention": (ops.multi_head_attention, *[(1, 20, 2, 8)] * 3),
}


def least_seconds(call):
    """By this thread's CPU time, which other programs hardly change."""
    call()
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        times.append((time.thread_time() - start) / CALLS)
    return min(times)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=as_id)
@on_our_clock
def test_call(benchmark, pytestconfig, monkeypatch, case):
    monkeypatch.setattr(triton_launch, "start", lambda *_: None)
    monkeypatch.setattr(self_check, "check", lambda *_: 1)
    for cache in ("_faults", "_scripts"):  # Later benchmarks must check their kernels.
        monkeypatch.setattr(choice, cache, {})
    bench, (function, *shapes) = bench_for(HAS_GPU, pytestconfig), CASES[case]
    inputs = [torch.rand(shape, device=bench.device) for shape in shapes]
    inputs = [t.to(memory_format=torch.channels_last) if t.shape == MAP else t for t in inputs]

    with uavkernels.backend("triton"), torch.no_grad():
        seconds = least_seconds(lambda: function(*inputs))
    row = {"call": case, "\N{MICRO SIGN}s": f"{1e6 * seconds:.0f}"}
    record_row(benchmark, "calls", bench, seconds, row)
