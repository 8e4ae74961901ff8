"""Times calls on a GPU, to choose among ways of doing the same work."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from uavkernels.ops.torch_internals import keep_gpu_busy

_TIMED_CALLS = 5
_HEAD_START_CYCLES = 2_000_000

Call = Callable[[], object]

_verdicts: dict[Hashable, bool] = {}


def size_class(tensor: Tensor) -> int:
    """Return a number that tensors share within a fourfold range of sizes."""
    return tensor.numel().bit_length() // 2


def milliseconds(call: Call) -> float:
    """Return the current GPU's time for a few calls, after one that is not timed."""
    call()
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(_HEAD_START_CYCLES)  # Else this would time Python, not the GPU.
    before.record()
    for _ in range(_TIMED_CALLS):
        call()
    after.record()
    after.synchronize()
    return before.elapsed_time(after)


def is_faster(main: Tensor, kind: Hashable, ours: Call, theirs: Call) -> bool:
    """Return whether our call beats theirs, which is timed once for each kind and size class.

    It is False where nothing may be timed: in deterministic mode, and in a graph's capture.
    """
    if torch.are_deterministic_algorithms_enabled():
        return False
    key = kind, main.device, main.dtype, size_class(main)
    if key not in _verdicts:
        with torch.cuda.device(main.device):
            if torch.cuda.is_current_stream_capturing():
                return False
            _verdicts[key] = milliseconds(ours) < milliseconds(theirs)
    return _verdicts[key]
