"""A short pass of every command. `make test-floors` runs it under the lowest versions."""

import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.data.video import read_frames

from ..helpers import TINY_AUTOUAVFORMER, TINY_RUN, as_assignments, write_clip
from .pins import pins

# So short a search rightly warns that its candidates are tied.
COMPLAINT = re.compile(
    r"Exception ignored|Traceback|[Ww]arning(?!: all candidates scored the same)"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floors")
    write_synthetic_set(folder / "set", train=12, val=2, size=(128, 96))
    (folder / "media").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "media/a.jpg")
    Image.fromarray(7000 + pixels.astype(np.uint16)).save(folder / "media/b.tif")
    write_clip(folder / "media/c.mp4", 3)
    return folder


@pytest.fixture
def run(folder):
    def run(*arguments):
        command = [sys.executable, "-I", "-m", "uavkernels", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        # An old library may complain, or fail inside compiled code, and still exit with 0.
        assert not COMPLAINT.search(done.stderr), done.stderr
        return done.stdout

    return run


def best_scores(out):
    lines = map(json.loads, (out / "detections.jsonl").read_text().splitlines())
    return [max(found["score"] for found in line["detections"]) for line in lines]


def test_the_lowest_versions_are_installed():
    pyproject = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    for pin in map(Requirement, pins(pyproject)):
        assert version(pin.name) in pin.specifier


def test_help_and_info(run):
    assert "check-data" in run("--help")
    assert "--epochs" in run("train", "--help")
    assert version("torch") in run("info")


def test_demo(run):
    assert "AP50" in run("demo", "--out=demo", "--minutes=0.01")


def test_check_data(run, folder):
    run("check-data", "set", "--out=sample")
    assert list((folder / "sample").glob("*.jpg"))


def test_train_resume_and_evaluate(run, folder):
    training = ["train", "set", "--model=hsf-detr-nano", "--epochs=1", "--out=run"]
    training += ["--tensorboard", "--workers=1", *as_assignments(TINY_RUN)]
    run(*training)
    run(*training, "--resume")
    assert list((folder / "run/tensorboard").iterdir())
    scores = json.loads(run("evaluate", "set", "--weights=run", "--out=scores", "--json"))
    assert scores["images"] == 2
    assert (folder / "scores/confusion.png").exists()


def test_search(run, folder):
    options = {"size": 64, "batch_size": 2, "supernet_epochs": 1, "finetune_epochs": 1}
    options |= {"population": 3, "parents": 2, "generations": 1, "calibration_inputs": 2}
    assignments = as_assignments(TINY_AUTOUAVFORMER | options)
    run("search", "set", "--model=autouavformer-nano", "--out=search", *assignments)
    run("export", "search", "--out=search.onnx")
    assert (folder / "search.onnx").exists()


def test_weights_and_their_export_predict_alike(run, folder):
    run("export", "starter", "--out=starter.onnx")
    run("predict", "media", "--threshold=0", "--out=by-weights", "--heatmap")
    run("predict", "media", "--threshold=0", "--out=by-onnx", "--weights=starter.onnx")
    scores = best_scores(folder / "by-weights")
    assert len(scores) == 5
    assert best_scores(folder / "by-onnx") == pytest.approx(scores, abs=1e-3)
    assert len(list(read_frames(folder / "by-onnx/c.mp4.boxes.mp4"))) == 3


@pytest.mark.parametrize("name", ["starter", "hsf-detr", "rt-detr-r18", "autouavformer"])
def test_profile(run, name):
    assert "parameters" in run("profile", name, "--size=64")
