"""Keeps a data loader's workers from ending before, or after, the run that they serve."""

import multiprocessing
import os
import signal
import threading

from uavkernels.interruption import SIGNALS


def follow_only_the_parent(_: int) -> None:
    """A loader's worker must outlive a signal to the whole job, but never its parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def watch() -> None:
        while parent.is_alive():
            received = signal.sigtimedwait(SIGNALS, 0.5)
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent.pid):
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
