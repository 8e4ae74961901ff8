"""Launches Triton kernels, on the fastest tile configuration that fits the GPU.

Triton's own autotuner would time kernels during a graph capture, and in deterministic mode.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from uavkernels.ops.gpu.trial import NoTileFitsError, current
from uavkernels.ops.torch_internals import keep_gpu_busy

Tiles = dict[str, int]  # Values of a kernel's tile parameters, with num_warps and num_stages.

_TIMED_LAUNCHES = 5
_HEAD_START_CYCLES = 2_000_000

_fastest: dict[tuple[Any, ...], Tiles] = {}


def kernel(function: Callable[..., None]) -> Any:
    """Apply `triton.jit`, so that no integer's value causes a new compilation.

    A kernel learns of alignment from a constant instead, through `aligned`.
    """
    parameters = inspect.signature(function).parameters.values()
    integers = [p.name for p in parameters if p.annotation is int or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integers)


@triton.jit
def aligned(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Return the same number, which the compiler now knows to be a multiple of VECTOR."""
    return number // VECTOR * VECTOR


def launch(
    function: Any,
    configurations: Sequence[Tiles],
    programs: Callable[[Tiles], int],
    *arguments: Any,
    adds_to: Tensor | None = None,
    **constants: Any,
) -> None:
    """Run a kernel as `programs(tiles)` programs, on the best of the tile configurations.

    Tuning runs a kernel many times, so it must not change its inputs. The exception is `adds_to`,
    which starts as zeros.
    """

    def run(tiles: Tiles) -> None:
        start(function, programs(tiles), arguments, constants | tiles)

    main, trial = arguments[0], current.trial
    if trial is not None:
        trial.configurations = max(trial.configurations, len(configurations))
        first = min(trial.configuration, len(configurations) - 1)
        configurations = [*configurations[first:], *configurations[:first]]
    elif len(configurations) > 1 and current.is_tuned:
        size = main.numel().bit_length() // 2
        key = (function, main.device, main.dtype, size, *constants.values())
        if key not in _fastest and not torch.cuda.is_current_stream_capturing():
            _fastest[key] = min(configurations, key=lambda tiles: _milliseconds(run, tiles))
            if adds_to is not None:
                adds_to.zero_()
        if key in _fastest:
            configurations = [_fastest[key], *configurations]

    for tiles in configurations:
        try:
            return run(tiles)
        except OutOfResources as error:
            shortage = f"{error.required} of {error.name}, and this GPU has {error.limit}"
    raise NoTileFitsError(f"the smallest tile of {function.fn.__name__} needs {shortage}")


def start(
    function: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]
) -> None:
    function[(programs,)](*arguments, **constants)


def _milliseconds(run: Callable[[Tiles], None], tiles: Tiles) -> float:
    try:
        run(tiles)
    except OutOfResources:
        return torch.inf
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(_HEAD_START_CYCLES)  # Else this would time Python, not the GPU.
    before.record()
    for _ in range(_TIMED_LAUNCHES):
        run(tiles)
    after.record()
    after.synchronize()
    return before.elapsed_time(after)
