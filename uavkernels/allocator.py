"""Tunes the process's memory allocator. Only the command and the benchmarks do this."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stops glibc from returning large tensors to the system, only to fault them in again.

    Those page faults slow a training step, and make plain PyTorch look slower than it is.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # The most that glibc accepts.
