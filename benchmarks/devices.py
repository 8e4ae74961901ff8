"""How a call's time and memory are measured on each device, and that device's ceilings."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

from uavkernels.allocator import keep_freed_memory, release_freed_memory
from uavkernels.ops.torch_internals import keep_gpu_busy
from uavkernels.timing import wall_seconds, warm_seconds

HAS_GPU = torch.cuda.is_available()


class Cpu:
    device, batch, dtype, tolerance = torch.device("cpu"), 1, torch.float32, 1e-4
    stream = contextlib.nullcontext

    def __init__(self):
        keep_freed_memory(of_any_size=True)
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        self.name = f"{model[1] if model else 'CPU'}, {torch.get_num_threads()} threads"

    def timer(self, call):
        """A function that times the call once, with warm caches if it is short."""
        is_short = wall_seconds(call) < 0.1
        return functools.partial(warm_seconds if is_short else wall_seconds, call)

    def peak_bytes(self, call):
        """By the process's resident size, which also sees what C++ allocates."""

        def status(name):
            return 1024 * int(
                re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            )

        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, _result = status("VmRSS"), call()
        return status("VmHWM") - before

    @functools.cached_property
    def ceilings(self):
        """FLOP/s of a large matrix product, and bytes/s of a large copy."""
        side = 8192 if self.device.type == "cuda" else 1024
        matrix = torch.randn(side, side, dtype=self.dtype, device=self.device)
        source, target = torch.ones(2, 2**28, dtype=torch.int8, device=self.device)
        with self.stream():
            timers = self.timer(lambda: matrix @ matrix), self.timer(lambda: target.copy_(source))
            product, copy = (min(timer() for _ in range(9)) for timer in timers)
        return 2 * side**3 / product, 2 * len(source) / copy


class Gpu(Cpu):
    device, batch, dtype, tolerance = torch.device("cuda"), 8, torch.bfloat16, 2e-2

    def __init__(self):
        self.name = torch.cuda.get_device_name()
        torch.backends.cudnn.benchmark = True
        self._cache = torch.empty(2**28, dtype=torch.int8, device=self.device)
        self._stream = torch.cuda.Stream()

    def stream(self):
        """A capture needs a side stream, and autograd needs the same one throughout."""
        torch.cuda.synchronize()
        return torch.cuda.stream(self._stream)

    def timer(self, call):
        """It replays a CUDA graph of the call between events, after overwriting the L2 cache."""
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            call()
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def seconds():
            keep_gpu_busy(500_000)  # Python gets ahead, so the GPU never waits for it.
            self._cache.zero_()
            before.record()
            graph.replay()
            after.record()
            after.synchronize()
            return before.elapsed_time(after) / 1000

        return seconds

    def peak_bytes(self, call):
        torch.cuda.reset_peak_memory_stats()
        before, _result = torch.cuda.memory_allocated(), call()
        return torch.cuda.max_memory_allocated() - before


@functools.cache
def _bench(kind):
    return kind()


def bench_for(on_gpu, config):
    if on_gpu and not HAS_GPU and not config.getoption("--dry-run"):
        pytest.skip("there is no GPU")
    return _bench(Gpu if on_gpu and HAS_GPU else Cpu)
