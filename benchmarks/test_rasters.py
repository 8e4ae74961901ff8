"""Positions, memory and time of `predict` on large rasters, each run in a process of its own.

UAVKERNELS_HIT_UAV must name a folder of HIT-UAV's frames.
"""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import Affine
from rasterio.warp import transform as reproject

from uavkernels.data.boxes import centre, iou
from uavkernels.data.duplicates import TWO_LABELS_IOU

from .devices import bench_for
from .rounds import on_our_clock, record_row

pytest.importorskip("pydantic")
from uavkernels.models import Detector

pytestmark = on_our_clock
WEIGHTS = "aerial-thermal"
GIB = 2**30
SURE = 0.6  # The objects that score this much in a frame by itself must come back.
TILES = {"tiled": True, "blockxsize": 256, "blockysize": 256}
NORTH_UP = "EPSG:32617", Affine(0.05, 0, 500_000, 0, -0.05, 3_285_000)
SPARSE = {
    "north-up": ((36_000, 36_000), *NORTH_UP),
    "rotated": ((36_000, 36_000), "EPSG:32617", Affine(0.04, -0.03, 5e5, -0.03, -0.04, 3_285_000)),
    "degrees": ((36_000, 36_000), "EPSG:4326", Affine(5e-7, 0, -58.4, 0, -4.5e-7, -34.6)),
    "oblong": ((40_000, 30_000), *NORTH_UP),
}


@pytest.fixture(scope="module")
def frames():
    """Return each frame's pixels and what is found in it by itself, the emptiest first."""
    if "UAVKERNELS_HIT_UAV" not in os.environ:
        pytest.skip("UAVKERNELS_HIT_UAV names no folder of frames")
    files = sorted(Path(os.environ["UAVKERNELS_HIT_UAV"]).glob("*.jpg"))
    chosen = files[:: max(1, len(files) // 30)][:30]
    pixels = [np.asarray(Image.open(file).convert("RGB")) for file in chosen]
    results = Detector.load(WEIGHTS, "cpu").predict(pixels)
    return sorted(zip(pixels, results, strict=True), key=lambda own: len(own[1].detections))


def write_raster(path, size, crs, transform, pieces, **options):
    shape = {"width": size[0], "height": size[1], "count": 3, "dtype": "uint8"}
    options |= {"crs": crs, "transform": transform, "compress": "deflate", "zlevel": 1}
    with rasterio.open(path, "w", "GTiff", sparse_ok=True, **shape, **options) as raster:
        for (left, top), pixels in pieces:
            window = (top, top + len(pixels)), (left, left + pixels.shape[1])
            raster.write(np.moveaxis(pixels, -1, 0), window=window)


def predict(path, save):
    command = [sys.executable, "-m", "benchmarks.timed_predict", str(path), "--device", "cpu"]
    command += ["--weights", WEIGHTS, "--save", save, "--out", str(path.with_suffix(""))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[0])


def pixels_by_map(file, crs, transform):
    """Return the pixel of each feature, by way of its position alone."""
    points = [own["geometry"]["coordinates"] for own in json.loads(file.read_text())["features"]]
    x, y = reproject("EPSG:4326", crs, *np.transpose(points))
    return np.linalg.solve(np.reshape(transform, (3, 3)), [x, y, np.ones(len(x))])[:2].T


def boxes_in(file):
    with file.open(encoding="utf-8-sig") as text:
        rows = [[row[side] for side in ("x0", "y0", "x1", "y1")] for row in csv.DictReader(text)]
    return np.array(rows, float)


@pytest.mark.parametrize("name", SPARSE)
def test_sparse(benchmark, pytestconfig, frames, tmp_path, name):
    """Frames lie in two corners, across a seam of the sections, and where four sections meet."""
    (width, height), crs, transform = SPARSE[name]
    corners = [(0, 0), (width - 640, height - 512), (width // 2 - 320, 5003)]
    corners.append((width // 2 - 320, height // 2 - 256))
    placed = list(zip(corners, frames[-8::2], strict=True))
    pieces = [(corner, pixels) for corner, (pixels, _) in placed]
    write_raster(tmp_path / "a.tif", (width, height), crs, transform, pieces, **TILES)
    cost = predict(tmp_path / "a.tif", "geojson,csv,pictures")

    points = pixels_by_map(tmp_path / "a/detections.geojson", crs, transform)
    found = boxes_in(tmp_path / "a/detections.csv")
    mapping_error = np.hypot(*(points - centre(found)).T).max()
    sure = np.vstack([own.xyxy[own.scores >= SURE] + corner * 2 for corner, (_, own) in placed])
    overlap = iou(sure[:, None], found)
    is_back = overlap.max(1) > 0.5
    errors = np.hypot(*(points[overlap.argmax(1)] - centre(sure))[is_back].T)
    row = {"raster": f"{width:,}x{height:,}, {name}", "back": f"{is_back.sum()} of {len(sure)}"}
    row["duplicates"] = str((np.triu(iou(found[:, None], found), 1) > TWO_LABELS_IOU).sum())
    row["map error, pixels"] = f"{mapping_error:.2f}"
    row["median shift"], row["largest shift"] = f"{np.median(errors):.2f}", f"{errors.max():.2f}"
    row["peak GiB"] = f"{cost['peak'] / GIB:.2f}"
    bench = bench_for(False, pytestconfig)
    record_row(benchmark, "raster positions", bench, cost["whole"]["wall"], row)
    assert mapping_error < 0.5
    assert np.median(errors) < 2
    assert is_back.mean() > 0.9
    assert cost["peak"] < 1.5 * GIB


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("tiles", (11_520, 7680), TILES),
        ("strips", (11_520, 7680), {}),
        ("tiles", (38_400, 23_040), TILES),
    ],
    ids=["tiles", "strips", "ten_times"],
)
def test_full(benchmark, pytestconfig, frames, tmp_path, name, size, options):
    """The raster is a mosaic of the emptier half of the frames, so that few tiles are crowded."""
    rng, half = np.random.default_rng(0), [pixels for pixels, _ in frames[: len(frames) // 2]]

    def row_of_frames():
        return np.hstack([half[i] for i in rng.integers(len(half), size=size[0] // 640)])

    pieces = (((0, top), row_of_frames()) for top in range(0, size[1], 512))
    write_raster(tmp_path / "a.tif", size, *NORTH_UP, pieces, num_threads="all_cpus", **options)
    cost = predict(tmp_path / "a.tif", "geojson,csv")
    (tmp_path / "a.tif").unlink()
    seconds, network = cost["scan"], cost["network"]
    row = {"raster": f"{size[0]:,}x{size[1]:,}, {name}", "seconds": f"{seconds['wall']:.1f}"}
    row["plans, seconds"] = f"{cost['whole']['wall'] - seconds['wall']:.1f}"
    row["over the network's"] = f"{seconds['wall'] / network['wall']:.2f}"
    row["by CPU time"] = f"{seconds['cpu'] / network['cpu']:.2f}"
    row["inputs over area"] = f"{cost['pixels'] / np.prod(size):.2f}"
    row["peak GiB"] = f"{cost['peak'] / GIB:.2f}"
    record_row(benchmark, "raster times", bench_for(False, pytestconfig), seconds["wall"], row)
    assert cost["peak"] < 1.5 * GIB
