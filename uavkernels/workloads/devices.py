"""How a call's time and memory are measured on each device, and that device's ceilings."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from uavkernels.allocator import keep_freed_memory, release_freed_memory
from uavkernels.errors import InputError
from uavkernels.ops.torch_internals import keep_gpu_busy
from uavkernels.timing import Timer, wall_seconds, warm_seconds

Call = Callable[[], object]

_PEAK_RESET = Path("/proc/self/clear_refs")


def _processor() -> str:
    file = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", file.read_text()) if file.exists() else None
    return model[1] if model else platform.machine()


def _process_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Cpu:
    """Measures on the processor. `batch`, `dtype` and `tolerance` are the benchmarks' defaults."""

    device, batch, dtype, tolerance = torch.device("cpu"), 1, torch.float32, 1e-4
    float32_tolerance, most_products = 1e-4, 1e11

    def __init__(self) -> None:
        keep_freed_memory(of_any_size=True)
        self.name = f"{_processor()}, {torch.get_num_threads()} threads"
        self.memory = 8 * 2**30  # Windows does not tell Python.
        if hasattr(os, "sysconf"):
            self.memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def timer(self, call: Call) -> Timer:
        """Return a function that times the call once, with warm caches if it is short."""
        is_short = wall_seconds(call) < 0.1
        return functools.partial(warm_seconds if is_short else wall_seconds, call)

    def peak_bytes(self, call: Call) -> int | None:
        """Return the resident memory that a call adds, with what C++ allocates. It needs Linux."""
        if not os.access(_PEAK_RESET, os.W_OK):
            return None
        release_freed_memory()
        _PEAK_RESET.write_text("5")
        before, _result = _process_bytes("VmRSS"), call()
        return _process_bytes("VmHWM") - before

    def ceilings(self, dtype: torch.dtype) -> tuple[float, float]:
        """Return the FLOP/s of a large matrix product, and the bytes/s of a large copy."""
        return _ceilings(self, 1024, torch.float32)  # The CPU's kernels compute in float32.


class Gpu(Cpu):
    """Measures on a CUDA GPU."""

    batch, dtype, tolerance = 8, torch.bfloat16, 2e-2
    float32_tolerance, most_products = 5e-3, 1e13  # cuDNN's float32 convolutions are TF32.

    def __init__(self, index: int = 0) -> None:
        torch.cuda.set_device(index)
        torch.backends.cudnn.benchmark = True
        self.device, self.name = torch.device("cuda", index), torch.cuda.get_device_name()
        self.memory = torch.cuda.mem_get_info()[1]
        self._cache = torch.empty(2**28, dtype=torch.int8, device=self.device)
        self._stream = torch.cuda.Stream()

    def stream(self) -> contextlib.AbstractContextManager[Any]:
        """Enter a side stream, which a capture needs. Autograd needs the same one throughout."""
        torch.cuda.synchronize()
        return torch.cuda.stream(self._stream)

    def timer(self, call: Call) -> Timer:
        """Return a timer that overwrites the L2 cache, then replays a CUDA graph of the call."""
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            call()
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def seconds() -> float:
            keep_gpu_busy(500_000)  # Python gets ahead, so the GPU never waits for it.
            self._cache.zero_()
            before.record()
            graph.replay()
            after.record()
            after.synchronize()
            return before.elapsed_time(after) / 1000

        return seconds

    def peak_bytes(self, call: Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        before, _result = torch.cuda.memory_allocated(), call()
        return torch.cuda.max_memory_allocated() - before

    def ceilings(self, dtype: torch.dtype) -> tuple[float, float]:
        return _ceilings(self, 8192, dtype)


@functools.cache
def _ceilings(bench: Cpu, side: int, dtype: torch.dtype) -> tuple[float, float]:
    with bench.stream():
        matrix = torch.randn(side, side, dtype=dtype, device=bench.device)
        source, target = torch.ones(2, 2**28, dtype=torch.int8, device=bench.device)
        timers = bench.timer(lambda: matrix @ matrix), bench.timer(lambda: target.copy_(source))
        product, copy = (min(timer() for _ in range(9)) for timer in timers)
    return 2 * side**3 / product, 2 * len(source) / copy


def open_device(name: str | None) -> Cpu:
    """Return the measurer of cpu, cuda or cuda:N. With no name, it takes a GPU if there is one."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and count == 0):
        return Cpu()
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", "cuda" if name is None else name)
    if match is None:
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if index >= count:
        raise InputError(f"device {name} cannot be used: torch finds {count} CUDA GPUs")
    return Gpu(index)
