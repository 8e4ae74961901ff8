"""Reading and scoring a made-up set of VisDrone's size, and one ten times as large."""

import gc
import io
import re
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("pycocotools")
from uavkernels.allocator import release_freed_memory
from uavkernels.data.splits import DataSet
from uavkernels.metrics.scores import score

# The tests are not on the path, which would put the unbuilt sources there too.
scenes = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "tests/metrics/scenes.py"))
each_scale = pytest.mark.parametrize("times", [1, 10], ids=["visdrone", "tenfold"])


def megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


def measure(benchmark, call):
    """Notes the resident memory that the call adds at its peak."""
    gc.collect()
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, result = megabytes("VmRSS"), benchmark.pedantic(call, rounds=1)
    benchmark.extra_info["note"] = f"{benchmark.name}: {megabytes('VmHWM') - before} MB"
    return result


def random_rows(random, count):
    """Left, top, width, height and class index."""
    return random.integers([0, 0, 4, 4, 0], [900, 900, 60, 60, 10], (count, 5))


@each_scale
def test_reading_labels(benchmark, tmp_path, times):
    random, image = np.random.default_rng(0), io.BytesIO()
    Image.new("1", (1000, 1000)).save(image, "PNG")
    for folder in ("images", "annotations"):
        (tmp_path / folder).mkdir()
    for number in range(6500 * times):
        rows = random_rows(random, 54).tolist()
        text = "".join(f"{x},{y},{w},{h},1,{label + 1},0,0\n" for x, y, w, h, label in rows)
        (tmp_path / "annotations" / f"{number}.txt").write_text(text)
        (tmp_path / "images" / f"{number}.png").write_bytes(image.getvalue())
    split = measure(benchmark, lambda: DataSet(tmp_path).for_scoring(None, decode=False))
    assert len(split.boxes) == 351_000 * times


@each_scale
@pytest.mark.parametrize("protocol", ["coco", "visdrone"])
def test_scoring(benchmark, protocol, times):
    random, truth, found = np.random.default_rng(0), [], []
    for _ in range(1600 * times):
        rows = np.vstack([random_rows(random, 54)] * 4 + [random_rows(random, 284)]).astype(float)
        rows[:, 2:4] += rows[:, :2]
        truth.append(np.column_stack([rows[:54], np.zeros(54)]))
        rows[:, :4] += random.uniform(-2, 2, (500, 4))
        found.append(np.column_stack([rows, random.random(500)]))
    split, found = scenes.split_of(truth, protocol), scenes.found_of(found)
    scores = measure(benchmark, lambda: score(split, found))
    assert 0 < scores.ap < 1
    if (protocol, times) == ("coco", 1):
        rival, start = scenes.by_pycocotools(split, found), time.perf_counter()
        precision = rival().eval["precision"]
        benchmark.extra_info["note"] += f"; pycocotools takes {time.perf_counter() - start:.1f} s"
        assert scores.ap == pytest.approx(precision[..., 0, -1].mean())
