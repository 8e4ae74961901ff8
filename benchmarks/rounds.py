"""Times rivals in turn, so that a noisy moment slows them all alike."""

from functools import partial

import pytest

from uavkernels.timing import medians_in_turn, wall_seconds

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
    """Return each rival's median seconds, and ours as "ours", which pytest-benchmark records."""
    timers = list(dict.fromkeys(rivals.values()))  # Two rivals may be one and the same call.
    fitting = SECONDS_FOR_A_CASE / (2 * sum(timer() for timer in timers))
    rounds = min(max(int(fitting), least_rounds), MOST_ROUNDS)
    our_samples = []

    def time_ours():
        our_samples.append(ours())
        return our_samples[-1]

    def replay_a_sample():
        _clock.seconds += our_samples.pop(0)

    *medians, our_median = medians_in_turn([*timers, time_ours], rounds)
    benchmark.pedantic(replay_a_sample, rounds=rounds)
    by_timer = dict(zip(timers, medians, strict=True))
    return {"ours": our_median} | {name: by_timer[timer] for name, timer in rivals.items()}


def compare_models(benchmark, name, task, bench, calls):
    """By the wall clock. Each call ends by reading a result, which waits for a GPU."""
    is_cpu = bench.device.type == "cpu"
    for call in calls.values():
        for _ in range(3):
            call()
    # A CPU's timer warms a short call up, which outlasts the previous rival's spinning threads.
    timers = {
        way: bench.timer(call) if is_cpu else partial(wall_seconds, call)
        for way, call in calls.items()
    }
    seconds = time_in_turn(benchmark, timers.pop("ours"), timers, least_rounds=11)
    benchmark.group, benchmark.name = f"{bench.device.type}, {task}", name
    benchmark.extra_info |= {"model": name, "task": task, "is_cpu": is_cpu, "seconds": seconds}
    benchmark.extra_info["hardware"] = bench.name
