"""Lets other threads work ahead of a loop, in order and within a bound on memory."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from queue import SimpleQueue
from typing import Generic, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREAD_NAME = "uavkernels-ahead"


def own_cores() -> int:
    """Return this process's share of the cores, which it may have to divide with other ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class ReadAhead(Generic[Item]):
    """Advances an iterator on another thread, inside a `with` block. An error comes in its place.

    Args:
        items: What is read.
        share: The share of the room that an item takes, from when it is read until the caller asks
            for the next. Reading pauses while the room is full. By default it holds two items.
    """

    def __init__(
        self, items: Iterable[Item], share: Callable[[Item], float] = lambda _: 0.5
    ) -> None:
        self._items, self._share = iter(items), share
        self._coming: SimpleQueue[tuple[Item, float] | BaseException] = SimpleQueue()
        # Sums of shares: of the items read, of those handed out, and of those done with.
        self._read = self._given = self._freed = 0.0
        self._is_reading, self._has_ended = True, False
        self._reader = ThreadPoolExecutor(1, _THREAD_NAME)
        self._filling = self._reader.submit(self._fill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_reading = False
        _shut_down(self._reader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if self._has_ended:
            raise StopIteration
        self._freed = self._given
        # A task that has yet to start will see the new room by itself.
        if self._filling.running() or self._filling.done():
            self._filling = self._reader.submit(self._fill)
        entry = self._coming.get()
        if isinstance(entry, BaseException):
            self._has_ended = True
            try:
                raise entry
            finally:
                del entry  # Or it and its traceback would keep each other, and the callers' memory.
        item, self._given = entry
        return item

    def is_ready(self) -> bool:
        """Return whether `next` would answer without waiting."""
        return self._has_ended or not self._coming.empty()

    def _fill(self) -> None:
        """Return once the room is full. A thread that waited here could keep Python from ending."""
        try:
            while self._is_reading and self._read < self._freed + 1:
                item = next(self._items)
                self._read += self._share(item)
                self._coming.put((item, self._read))
                del item  # Its pixels must not outlast their room.
        except BaseException as end:  # StopIteration too.
            self._is_reading = False
            self._coming.put(end)


def read_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Read the next item on another thread, while the caller works on this one."""
    with ReadAhead(items) as coming:
        yield from coming


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    share: Callable[[Item], float],
    threads: int,
) -> Iterator[Result]:
    """Yield a function's result for each item, in order, while a pool works on the next ones.

    Args:
        function: What is called on the pool's threads.
        items: They are read on one further thread, so a slow source holds up no earlier result.
        share: As for `ReadAhead`. It stands for the item's result too.
        threads: The size of the pool.
    """
    pool = ThreadPoolExecutor(threads, _THREAD_NAME)
    try:
        tasks = ((share(item), pool.submit(function, item)) for item in items)
        with ReadAhead(tasks, itemgetter(0)) as coming:
            for _, task in coming:
                yield task.result()
    finally:
        _shut_down(pool)


def _shut_down(pool: ThreadPoolExecutor) -> None:
    # The garbage collector may close a dropped loop on one of the very threads that it waits for.
    is_ours = threading.current_thread().name.startswith(_THREAD_NAME)
    is_dropped = isinstance(sys.exception(), GeneratorExit)
    pool.shutdown(wait=not (is_ours and is_dropped), cancel_futures=True)
