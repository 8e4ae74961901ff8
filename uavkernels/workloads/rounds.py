"""Times rivals in turn, so that a noisy moment slows them all alike."""

from typing import TypeVar

from uavkernels.timing import Timer, medians_in_turn

SECONDS_FOR_A_CASE, MOST_ROUNDS = 2.0, 40

Key = TypeVar("Key")


def fastest(timers: dict[Key, Timer]) -> Key:
    """Return the key of the fastest timer, by a few trials. One far behind gets no more."""
    times = {key: timer() for key, timer in timers.items()}
    least = min(times.values())
    close = [key for key in times if times[key] < 2 * least]
    if len(close) > 1 and least < 0.1:
        for key in close * 4:
            times[key] = min(times[key], timers[key]())
    return min(times, key=times.__getitem__)


def time_rounds(
    ours: Timer, rivals: dict[str, Timer], least_rounds: int = 3
) -> tuple[dict[str, float], list[float]]:
    """Return the median seconds of "ours" and of each rival, and then each of our own times."""
    timers = list(dict.fromkeys(rivals.values()))  # Two rivals may be one and the same call.
    fitting = SECONDS_FOR_A_CASE / (2 * sum(timer() for timer in timers))
    rounds = min(max(int(fitting), least_rounds), MOST_ROUNDS)
    our_samples: list[float] = []

    def time_ours() -> float:
        our_samples.append(ours())
        return our_samples[-1]

    *medians, our_median = medians_in_turn([*timers, time_ours], rounds)
    by_timer = dict(zip(timers, medians, strict=True))
    seconds = {"ours": our_median} | {name: by_timer[timer] for name, timer in rivals.items()}
    return seconds, our_samples
