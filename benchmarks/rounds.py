"""Hands what our own timers measure to pytest-benchmark."""

from dataclasses import asdict
from functools import partial

import pytest

from uavkernels.timing import wall_seconds
from uavkernels.workloads.rounds import time_rounds


class Clock:
    """pytest-benchmark's timer. It moves by what our own timers measure."""

    __name__ = "measured"

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


_clock = Clock()
on_our_clock = pytest.mark.benchmark(timer=_clock)


def as_id(text):
    """Return a case's name in a form that `-k` can pick."""
    return text.replace(", ", "-").replace(" ", "_")


def _record(benchmark, our_samples):
    remaining = iter(our_samples)

    def replay_a_sample():
        _clock.seconds += next(remaining)

    benchmark.pedantic(replay_a_sample, rounds=len(our_samples))


def time_in_turn(benchmark, ours, rivals, least_rounds=3):
    """Return each rival's median seconds, and ours as "ours", which pytest-benchmark records."""
    seconds, our_samples = time_rounds(ours, rivals, least_rounds)
    _record(benchmark, our_samples)
    return seconds


def record_op(benchmark, result, area):
    _record(benchmark, result.our_samples)
    benchmark.group, benchmark.name = f"{result.backend}, {area}, {result.direction}", result.case
    benchmark.extra_info |= asdict(result) | {"area": area, "is_cpu": result.device == "cpu"}


def record_row(benchmark, name, bench, seconds, row):
    """Add a row, as each column's text by its title, to the table of this name."""
    _record(benchmark, [seconds])
    benchmark.group = name
    benchmark.extra_info |= {"table": name, "row": row, "hardware": bench.name}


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
