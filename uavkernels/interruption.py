"""Lets Ctrl-C, SIGTERM and SIGHUP end a program only where nothing is half written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
SIGNALS = (signal.SIGINT, *_ENDING_SIGNALS)


class Interruption:
    """Notes a signal that arrives during `held_back`, in `received`."""

    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Put a signal off until the block has ended. A second Ctrl-C takes its course at once."""
        in_main = threading.current_thread() is threading.main_thread()
        usual = {number: signal.getsignal(number) for number in SIGNALS if in_main}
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


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise SystemExit, so that files are closed as after Ctrl-C."""

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)  # The status that a shell reports for that signal.

    usual = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number, handler in usual.items():
        if handler != signal.SIG_IGN:  # Under nohup, the run goes on.
            signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@contextmanager
def cleaning_up_on_signals(clean_up: Callable[[], None]) -> Iterator[None]:
    """Call a function before SIGTERM or SIGHUP ends the program, which runs no finalisers."""

    def end(number: int, _: FrameType | None) -> None:
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    in_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _ENDING_SIGNALS if in_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, end)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
