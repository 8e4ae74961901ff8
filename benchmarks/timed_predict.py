"""Runs `uavkernels predict` with the given arguments, and prints what it cost as a line of JSON.

It is a process of its own, so that its peak memory is that of the command alone.
"""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from uavkernels.cli import app
from uavkernels.runtime import prediction

_predict_to_folder = prediction.predict_to_folder


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def seconds_of(call, *arguments):
    start = clocks()
    call(*arguments)
    return clocks() - start


def timed_predict_to_folder(detector, *arguments, **options):
    """Time the whole, the scan without its one-off plans, and the network on the same shapes."""
    run, counts, first_calls = detector.runner.run, Counter(), {}

    def noting(pixels):
        counts[pixels.shape] += 1
        start = time.perf_counter(), time.thread_time()  # The reader's thread works meanwhile.
        outputs = run(pixels)
        spent = np.subtract((time.perf_counter(), time.thread_time()), start)
        first_calls.setdefault(pixels.shape, spent)
        return outputs

    detector.runner.run = noting
    whole = seconds_of(lambda: _predict_to_folder(detector, *arguments, **options))
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    network = plans = np.zeros(2)
    for shape, count in counts.items():  # Now nothing else runs.
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        once = np.median([seconds_of(run, pixels) for _ in range(3)], axis=0)
        network, plans = network + count * once, plans + np.maximum(first_calls[shape] - once, 0)
    times = {"whole": whole, "scan": whole - plans, "network": network}
    figures = {name: {"wall": wall, "cpu": cpu} for name, (wall, cpu) in times.items()}
    figures["pixels"] = sum(count * int(np.prod(shape[:3])) for shape, count in counts.items())
    print(json.dumps(figures | {"peak": 1024 * int(peak[1])}))


if __name__ == "__main__":
    prediction.predict_to_folder = timed_predict_to_folder
    app(["predict", *sys.argv[1:]])
