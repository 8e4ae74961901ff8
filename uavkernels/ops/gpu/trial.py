"""Which tiles this thread's kernels run on: the dispatcher sets it, and the launcher reads it."""

import threading
from dataclasses import dataclass


class NoTileFitsError(RuntimeError):
    """Every tile configuration of a kernel needs more than this GPU has."""


@dataclass
class Trial:
    """A self-check, which runs kernels that are not yet trusted."""

    configuration: int = 0  # Each kernel runs the one at this place in its list.
    configurations: int = 1  # The length of the longest list so far.


class _Current(threading.local):
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self.is_tuned = False  # Else each kernel runs its first configuration that fits.


current = _Current()
