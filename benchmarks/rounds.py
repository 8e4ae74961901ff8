"""Times rivals in turn, so that a noisy moment slows them all alike."""

import statistics
from functools import partial

import pytest

from .devices import wall_seconds

SECONDS_FOR_A_CASE, MOST_ROUNDS = 2.0, 40


class Clock:
    """pytest-benchmark's timer. It moves by what our own timers measure."""

    __name__ = "measured"

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


_clock = Clock()
on_our_clock = pytest.mark.benchmark(timer=_clock)


def fastest(timers):
    """The key of the fastest timer, by a few trials. One far behind gets no more."""
    times = {key: timer() for key, timer in timers.items()}
    least = min(times.values())
    close = [key for key in times if times[key] < 2 * least]
    if len(close) > 1 and least < 0.1:
        for key in close * 4:
            times[key] = min(times[key], timers[key]())
    return min(times, key=times.get)


def time_in_turn(benchmark, ours, rivals, least_rounds=3):
    """pytest-benchmark records `ours`. Returns each rival's median seconds, and ours as "ours"."""
    samples = {name: [] for name in ["ours", *rivals]}

    def time_rivals():
        latest = {timer: timer() for timer in dict.fromkeys(rivals.values())}
        for name, timer in rivals.items():
            samples[name].append(latest[timer])

    def time_ours():
        samples["ours"].append(ours())
        _clock.seconds += samples["ours"][-1]

    time_rivals()
    fitting = SECONDS_FOR_A_CASE / (2 * sum(samples[name].pop() for name in rivals))
    rounds = min(max(int(fitting), least_rounds), MOST_ROUNDS)
    benchmark.pedantic(time_ours, setup=time_rivals, rounds=rounds)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def compare_models(benchmark, name, task, bench, calls):
    """By the wall clock. Each call ends by reading a result, which waits for a GPU."""
    is_cpu = bench.device.type == "cpu"
    for call in calls.values():
        for _ in range(3):
            call()
    timers = {way: partial(wall_seconds, call) for way, call in calls.items()}
    seconds = time_in_turn(benchmark, timers.pop("ours"), timers, least_rounds=11)
    benchmark.group, benchmark.name = f"{bench.device.type}, {task}", name
    benchmark.extra_info |= {"model": name, "task": task, "is_cpu": is_cpu, "seconds": seconds}
