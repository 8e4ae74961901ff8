"""Images a second through the whole of `train` and `predict`, and how busy they keep the GPU."""

import itertools
import statistics
import subprocess

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from uavkernels.timing import wall_seconds

from .devices import bench_for, is_dry_run
from .rounds import on_our_clock, record_row

pytest.importorskip("pydantic")
from uavkernels.cli import app
from uavkernels.data.synthetic import draw_scene, write_synthetic_set
from uavkernels.models import train

pytestmark = [pytest.mark.gpu, on_our_clock]
BATCH = 16


def seconds_and_busy_share(call, device):
    """The share is that of the time in which some kernel ran, as the driver samples it."""
    if device.type == "cpu":
        return wall_seconds(call), None
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(
        ["nvidia-smi", gpu, *query], stdout=subprocess.PIPE, text=True
    ) as sampler:
        try:
            seconds = wall_seconds(call)
        finally:
            sampler.terminate()
        # A part of a divided GPU has no such figure.
        percents = [int(word) for word in sampler.stdout.read().split() if word.isdecimal()]
    return seconds, statistics.mean(percents) / 100 if percents else None


def record(benchmark, bench, work, images, seconds, busy):
    row = {"work": work, "images a second": f"{images / seconds:.1f}"}
    row["GPU busy"] = "" if busy is None else f"{busy:.0%}"
    record_row(benchmark, "throughput", bench, seconds, row)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes") / "set"
    write_synthetic_set(folder, *((2, 1, (96, 96)) if is_dry_run(True) else (256, 16, (640, 512))))
    return folder


@pytest.mark.parametrize("name", ["autouavformer-nano", "hsf-detr"])
def test_train(benchmark, pytestconfig, scenes, tmp_path, name):
    """With the start, the loader, the validations and the checkpoints, but not the compiling."""
    bench, runs = bench_for(True, pytestconfig), itertools.count()
    options = {"precision": "bfloat16", "batch_size": BATCH, "epochs": 8}
    if is_dry_run(True):
        if name == "hsf-detr":
            pytest.skip("one model is enough for a dry run")
        options = {"size": 64, "batch_size": 2, "epochs": 1}
    steps = []

    def run(**changes):
        out, device = tmp_path / str(next(runs)), str(bench.device)
        result = train(scenes, name, out, device=device, progress=False, **options | changes)
        steps.append(result.steps)

    run(epochs=1)
    seconds, busy = seconds_and_busy_share(run, bench.device)
    work = f"`train`, `{name}`, batch {options['batch_size']}"
    record(benchmark, bench, work, steps[-1] * options["batch_size"], seconds, busy)


def test_predict(benchmark, pytestconfig, tmp_path):
    """From a folder of JPEG files to `detections.jsonl`, with the loading of the starter."""
    bench, runs = bench_for(True, pytestconfig), itertools.count()
    count, size = (1, (192, 108)) if is_dry_run(True) else (500, (1920, 1080))
    # A scene that is drawn at full size holds a crowd, which is scanned more than once.
    picture = draw_scene((240, 135), np.random.default_rng(0))[0].resize(size)
    (tmp_path / "frames").mkdir()
    for index in range(count):
        picture.save(tmp_path / "frames" / f"{index}.jpg")

    def run():
        arguments = ["predict", str(tmp_path / "frames"), f"--out={tmp_path / str(next(runs))}"]
        arguments += ["--save=jsonl", f"--device={bench.device}", "--precision=bfloat16"]
        assert CliRunner().invoke(app, arguments).exit_code == 0

    run()
    work = f"`predict`, starter, {size[0]}x{size[1]}"
    record(benchmark, bench, work, count, *seconds_and_busy_share(run, bench.device))
