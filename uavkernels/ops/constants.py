"""Small tables that are copied to a GPU once, as a CUDA graph cannot hold such a copy."""

import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def run_on_new_thread(function: Callable[[], T]) -> T:
    """Run a function on a new thread, clear of the caller's autocast, modes, hooks and pool."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, which takes no work once the main thread has returned.
    threading.Thread(target=run).start()
    return outcome.result()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


# Never evicted: a captured graph may hold the address.
@functools.cache
def cached_table(device: torch.device, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """Return the CPU tensor `make(*arguments)` on the device, copying it there only once."""
    if is_capturing(device):
        raise RuntimeError("run a call once on these shapes before a CUDA graph captures it")
    return run_on_new_thread(lambda: make(*arguments).to(device))


def _tensor(values: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype)


def cached_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `torch.tensor(values)` as a table, which is made only once."""
    return cached_table(device, _tensor, values, dtype)


def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `torch.tensor(values)`. Callers may share it, so they must not change it."""
    if device.type == "cpu" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return cached_constant(values, dtype, device)
