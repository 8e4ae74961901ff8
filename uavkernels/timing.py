"""Times calls by the wall clock, for the demo, the profiler, the search and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

Timer = Callable[[], float]  # Runs something once, and returns the seconds that it took.


def wall_seconds(call: Callable[[], object]) -> float:
    """Return the seconds that one call takes. A call that uses a GPU must itself wait for it."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def warm_seconds(call: Callable[[], object]) -> float:
    """Return the seconds of a second call, after a first has warmed the caches and allocator."""
    call()
    return wall_seconds(call)


def medians_in_turn(timers: Sequence[Timer], rounds: int) -> list[float]:
    """Return each timer's median. They take turns, so that a noisy moment slows them all alike."""
    by_round = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(samples) for samples in zip(*by_round, strict=True)]


def median_seconds(call: Callable[[], object], rounds: int) -> float:
    """Return the median time of `rounds` calls, after one call that is not timed."""
    call()
    return medians_in_turn([partial(wall_seconds, call)], rounds)[0]
