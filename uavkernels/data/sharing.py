"""Spreads work on a data set's files over threads, and over the processes of one run."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Has each process call a function on its share of some items, and returns all results in order.
Share = Callable[[Callable[[Sequence[Any]], list[Any]], Sequence[Any]], list[Any]]


def alone(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """Do all the work in this process."""
    return work(items)


def map_files(
    function: Callable[[Item], Result], items: Sequence[Item], share: Share
) -> list[Result]:
    """Return the function's result for each item. Threads help, as reading releases the GIL."""

    def in_threads(own: Sequence[Item]) -> list[Result]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(function, own))

    return share(in_threads, items)
