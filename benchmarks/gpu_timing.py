"""Times GPU work for pytest-benchmark. With no GPU, `--dry-run` takes the same steps on the CPU."""

import time

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
ROUNDS = 30 if HAS_GPU else 2


class DeviceClock:
    """It runs only while the GPU does the work that is being measured."""

    __name__ = "cuda_events"

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


CLOCK = DeviceClock()
on_device_clock = pytest.mark.benchmark(timer=CLOCK if HAS_GPU else time.perf_counter)


def skip_without_gpu(config):
    if not (HAS_GPU or config.getoption("--dry-run")):
        pytest.skip("there is no GPU")


def wall_seconds(function):
    """For each call in a row, with Python and the launches."""
    function()
    torch.accelerator.synchronize() if HAS_GPU else None
    start = time.perf_counter()
    for _ in range(ROUNDS):
        function()
    torch.accelerator.synchronize() if HAS_GPU else None
    return (time.perf_counter() - start) / ROUNDS


def time_replays(benchmark, function):
    """Replays a CUDA graph of the call between events, after overwriting the L2 cache.

    The caller is on a side stream, as a capture must be.
    """
    function()
    if not HAS_GPU:
        return benchmark.pedantic(function, rounds=ROUNDS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        function()
    cache = torch.empty(2**28, dtype=torch.int8, device=DEVICE)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay():
        torch.cuda._sleep(500_000)  # Python gets ahead, so the GPU never waits for it.
        cache.zero_()
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        CLOCK.seconds += before.elapsed_time(after) / 1000

    return benchmark.pedantic(replay, rounds=ROUNDS, warmup_rounds=3)
