"""Lets a self-check run kernels that are not yet trusted, on the tiles of its choice."""

import threading
from dataclasses import dataclass


class NoTileFitsError(RuntimeError):
    """Every tile configuration of a kernel needs more than this GPU has."""


@dataclass
class Trial:
    configuration: int = 0  # Each kernel runs the one at this place in its list.
    configurations: int = 1  # The length of the longest list so far.


class _Current(threading.local):
    def __init__(self) -> None:
        self.trial: Trial | None = None


current = _Current()
