"""A training step beside its rivals and beside another install, and the loader that feeds it.

`UAVKERNELS_EARLIER` names the Python of that other install. `UAVKERNELS_FRAMES` names a data set
of 1080p frames for the loader, which otherwise gets made-up ones.
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import uavkernels

from .devices import bench_for, is_dry_run
from .rounds import compare_models, on_our_clock, record_row, time_in_turn

pytest.importorskip("pydantic")
import psutil

from uavkernels.data.synthetic import draw_scene
from uavkernels.models import Recipe, create_model
from uavkernels.models.catalog import preset
from uavkernels.models.training import ordering, sampling
from uavkernels.models.training.job import Job
from uavkernels.models.training.stepper import Stepper

from . import training_steps

WORKERS, CACHED_FRAMES = 4, 72


@pytest.mark.parametrize("name", ["hsf-detr", "autouavformer"])
@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@on_our_clock
def test_training_step(benchmark, request, name, place):
    bench = bench_for(place == "gpu", request.config)
    recipe = Recipe(precision=str(bench.dtype).removeprefix("torch."))
    side = 64 if is_dry_run(place == "gpu") else 640
    batch = training_steps.random_batch(bench.batch, (side, side), 20, bench.device)

    def stepping(compiled=False, cuda_graph=False):
        torch.manual_seed(0)
        model = create_model(name, num_classes=10).to(bench.device)
        stepper = Stepper(model, recipe, cuda_graph=cuda_graph)
        if compiled:
            stepper.compile()

        def step():
            assert stepper.step(*batch, 1e-5) is not None

        return step

    on_reference = uavkernels.backend("reference")
    calls = {"ours": stepping(cuda_graph=True), "reference": on_reference(stepping())}
    if place == "gpu":
        calls["reference, replayed"] = on_reference(stepping(cuda_graph=True))
        calls["ours, not replayed"] = stepping()
    if not request.config.getoption("--no-compile"):
        torch.compiler.reset()  # Else earlier cases would count towards its limit of shapes.
        calls["compiled"] = on_reference(stepping(compiled=True))
    compare_models(benchmark, name, f"training step, batch {bench.batch}", bench, calls)


def ask_for_a_step(process):
    time.sleep(0.05)  # Until the other process's threads have stopped spinning.
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


@pytest.mark.parametrize(
    ("name", "rounds"), [("hsf-detr-nano", 80), ("autouavformer-nano", 80), ("autouavformer", 9)]
)
@on_our_clock
def test_step_beside_an_earlier_install(benchmark, request, name, rounds):
    if "UAVKERNELS_EARLIER" not in os.environ:
        pytest.skip("UAVKERNELS_EARLIER names no other install's Python")
    bench, timers = bench_for(False, request.config), []
    with ExitStack() as stack:
        for python in (sys.executable, os.environ["UAVKERNELS_EARLIER"]):
            command = [python, training_steps.__file__, name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            timers.append(partial(ask_for_a_step, process))
            timers[-1]()
        seconds = time_in_turn(benchmark, timers[0], {"earlier": timers[1]}, rounds)
    benchmark.group, benchmark.name = "cpu, a step of the model's recipe", name
    benchmark.extra_info |= {"model": name, "task": "a step of its recipe", "is_cpu": True}
    benchmark.extra_info |= {"seconds": seconds, "hardware": bench.name}


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    if "UAVKERNELS_FRAMES" in os.environ:
        return Path(os.environ["UAVKERNELS_FRAMES"])
    folder, random = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    for part in ("images", "annotations"):
        (folder / part).mkdir()
    for number in range(300):
        scene = draw_scene((240, 135), random)[0]
        scene.resize((1920, 1080), Image.Resampling.BILINEAR).save(folder / f"images/{number}.jpg")
        (folder / f"annotations/{number}.txt").write_text("900,500,40,30,1,1,0,0\n")
    return folder


def cpu_seconds():
    """Of this process and the loader's workers."""
    workers = [psutil.Process(worker.pid) for worker in multiprocessing.active_children()]
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


@pytest.mark.parametrize("name", ["hsf-detr", "hsf-detr-nano"])
@pytest.mark.parametrize("threads", ["all", "one"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@on_our_clock
def test_loader(benchmark, request, monkeypatch, frames, name, threads):
    """The cache is cut to a small part of the set, so that frames are decoded as in a large one.

    With several threads, the time includes their spinning once they have turned a batch into
    floats. In training, a step would use that time, and a GPU converts the batch itself.
    """
    bench, (config, recipe, _) = bench_for(False, request.config), preset(name)
    if threads == "one":
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
    for module in (ordering, sampling):
        monkeypatch.setattr(module, "CACHE_BYTES", CACHED_FRAMES * 1920 * 1080 * 3)
    stream = Job.prepare(frames, config, recipe, "cpu", WORKERS, 0).batches()

    def seconds_for(samples):
        start = cpu_seconds()
        for _ in itertools.islice(stream, samples // recipe.batch_size):
            pass
        return (cpu_seconds() - start) / samples

    seconds_for(2 * CACHED_FRAMES)
    seconds = seconds_for(240)
    row = {"recipe": f"`{name}`", "threads": threads, "samples a CPU-second": f"{1 / seconds:.0f}"}
    record_row(benchmark, "loader", bench, seconds, row)
    benchmark.extra_info["note"] = f"loader: {row}"
