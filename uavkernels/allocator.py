"""Steers glibc's memory allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def keep_freed_memory(of_any_size: bool = False) -> None:
    """Stops glibc from returning large tensors to the system, only to fault them in again.

    Those page faults slow a training step, and make plain PyTorch look slower than it is. Keeping
    blocks over 32 MB too is for benchmarks: in a long run they could fragment the heap.
    It changes the whole process, so only the command and the benchmarks call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # The most that glibc accepts.
        if of_any_size:
            mallopt(_M_TRIM_THRESHOLD, -1)
            mallopt(_M_MMAP_MAX, 0)


def release_freed_memory() -> None:
    """Return the heap's free pages to the system, which glibc would keep for later tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
