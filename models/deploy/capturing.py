"""Records the kernels of a piece of code as a CUDA graph, for prediction and for training."""

import gc
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from uavkernels.errors import FallbackWarning
from uavkernels.ops.torch_internals import abandon_pool

# Starting a capture waits for the whole GPU, which would spoil one on another thread.
_capturing = threading.Lock()


@contextmanager
def capture(stream: torch.cuda.Stream, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Record the block's kernels without running them.

    Args:
        stream: The side stream to record on.
        pool: The memory of an earlier graph on that stream, to share with it, or None.

    Yields:
        The graph, which can be replayed once the block has ended.
    """
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    # The stream's own block restores the caller's stream, which a capture that fails does not.
    with _capturing, _without_collection(), torch.cuda.stream(stream):
        try:
            with torch.cuda.graph(graph, pool, stream, "thread_local"):
                yield graph
        except RuntimeError:
            _leave_failed_capture(stream, pool)
            raise


def _leave_failed_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """Tell torch 2.11 that a capture is over, which it does not note if CUDA has aborted it.

    Its allocator would never free memory again, and its generator would refuse to draw numbers.
    """
    abandon_pool(stream.device_index, pool)
    # Only the end of a sound capture frees the generator. An empty one would warn.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
        torch.zeros(1, device=stream.device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Hold the garbage collector back, since freeing an old graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def warn_of_no_graphs(reason: object) -> None:
    """Say that the network goes on without graphs. Only the reason's first line is shown."""
    first_line = str(reason).partition("\n")[0]
    message = f"the network runs without CUDA graphs, which is slower: {first_line}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
