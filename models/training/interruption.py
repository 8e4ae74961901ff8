"""Holds Ctrl-C and SIGTERM back until a step is whole and saved."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """The signal takes its course at the end of the block. A second Ctrl-C does so at once."""
        in_main = threading.current_thread() is threading.main_thread()
        usual = {number: signal.getsignal(number) for number in _SIGNALS if in_main}
        usual = {
            n: handler for n, handler in usual.items() if handler not in (None, signal.SIG_IGN)
        }
        for number in usual:
            signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
        if (received := self.received) is not None:
            self.received = None
            signal.raise_signal(received)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def follow_only_the_parent(_: int) -> None:
    """A loader's worker must outlive a signal to the whole job, but never its parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def watch() -> None:
        while parent.is_alive():
            received = signal.sigtimedwait(_SIGNALS, 0.5)
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent.pid):
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
