"""Runs `uavkernels predict` with the given arguments, and prints what it cost as a line of JSON.

It is a process of its own, so that its peak memory is that of the command alone.
"""

import json
import re
import sys
import time
from pathlib import Path

from uavkernels.cli import app
from uavkernels.runtime import prediction

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_predict_to_folder = prediction.predict_to_folder


def timed_predict_to_folder(detector, *arguments, **options):
    """The network's own time is that of the same inputs afterwards, while nothing else runs."""
    run, shapes, samples = detector.runner.run, [], {}

    def noting(pixels):
        shapes.append(pixels.shape)
        samples[pixels.shape] = pixels
        return run(pixels)

    detector.runner.run = noting
    whole = seconds_of(lambda: _predict_to_folder(detector, *arguments, **options))
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    network = dict.fromkeys(CLOCKS, 0.0)
    for shape, pixels in samples.items():
        times = sorted((seconds_of(lambda own=pixels: run(own)) for _ in range(3)), key=by_wall)
        for clock in CLOCKS:
            network[clock] += shapes.count(shape) * times[1][clock]
    pixels_run = sum(count * height * width for count, height, width, _ in shapes)
    figures = {"whole": whole, "network": network, "pixels": pixels_run}
    print(json.dumps(figures | {"peak": 1024 * int(peak[1])}))


def by_wall(seconds):
    return seconds["wall"]


def seconds_of(call):
    starts = {name: clock() for name, clock in CLOCKS.items()}
    call()
    return {name: clock() - starts[name] for name, clock in CLOCKS.items()}


if __name__ == "__main__":
    prediction.predict_to_folder = timed_predict_to_folder
    app(["predict", *sys.argv[1:]])
