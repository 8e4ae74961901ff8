import json
import re

import pytest

from uavkernels.models import Detector, create_model
from uavkernels.ops import extension
from uavkernels.runtime import InferenceSettings
from uavkernels.workloads import workloads

from ..helpers import TINY_MODEL, editing


def test_info_says_what_runs_and_why_the_rest_does_not(run, monkeypatch):
    status, printed = run("info")
    assert status == 0
    for line in (
        r"cpu +runs",
        rf"{extension.kernels.name} +runs",
        r"cuda +no: the tensors are on cpu",
        "CUDA kernels built for: ",
        r"reference +no: cpu comes first",
    ):
        assert re.search(line, printed.out)
    monkeypatch.setenv("UAVKERNELS_BACKEND", "reference")
    assert re.search("cpu +no: reference was asked for", run("info")[1].out)


def test_train_then_evaluate(run, dataset, tmp_path):
    for split in ("train", "val"):
        with editing(dataset, split) as content:
            content["categories"][0]["name"] = "[/bold] :car:"
    options = ["--set", "size=64,96", "--set", "batch-size=2", "--set", "pacst=false"]
    status, printed = run(
        "train",
        dataset,
        "--model",
        "hsf-detr-nano",
        "--epochs",
        1,
        "--out",
        tmp_path / "run",
        *options,
    )
    assert status == 0
    assert "[/bold] :car:" in printed.out
    weights = tmp_path / "run" / "best.safetensors"
    detector = Detector.load(weights)
    assert (detector.inference.size, detector.model.config.pacst) == ((64, 96), False)

    status, printed = run("evaluate", dataset, "--weights", weights, "--split", "train", "--json")
    scores = json.loads(printed.out)
    assert (status, scores["protocol"], scores["images"]) == (0, "coco", 4)
    assert 0 <= scores["ap"] <= scores["ap50"] <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "yolo"], "no model 'yolo'"),
        (["--set", "mosaic"], "NAME=VALUE"),
        (["--set", "mosaic=often"], "mosaic: Input should be a valid number"),
        (["--set", "seed=1"], "seed is an argument of the command"),
    ],
)
def test_a_mistake_is_one_line(run, dataset, arguments, message):
    status, _ = run("train", dataset, *arguments)
    assert re.fullmatch(f"error: .*{message}.*", status)


def test_the_demo_runs_from_ops_to_pictures(run, tmp_path, monkeypatch):
    quickest = workloads()[-2:]
    monkeypatch.setattr("uavkernels.workloads.headline_workloads", lambda: quickest)
    status, printed = run("demo", "--out", tmp_path, "--minutes", 0.01)
    assert status == 0
    assert len(re.findall(r"\de-0[5-9] +\de-0[5-9] .*\dx", printed.out)) == 2
    assert "AP50" in printed.out
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 24


def test_profile_lists_modules_and_ops_and_saves_a_trace(run, tmp_path):
    trace = tmp_path / "new" / "trace.json"
    status, printed = run("profile", "hsf-detr-nano", "--size", 64, "--trace", trace)
    assert status == 0
    parameters = sum(p.numel() for p in create_model("hsf-detr-nano").fuse().parameters())
    for line in (
        r"backbone +[\d,]+ ",
        r"fused_conv2d +\d+ ",
        f"{parameters:,} parameters.*1x3x64x64",
        r"its plan.* ms in \d+ kernels",
        "run in PyTorch: none",
    ):
        assert re.search(line, printed.out)
    events = json.loads(trace.read_text())["traceEvents"]
    assert "uavkernels::fused_conv2d" in {event.get("name") for event in events}


def test_profile_takes_a_weights_file(run, tmp_path):
    model = create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL)
    Detector(model, ["car"], InferenceSettings(size=(64, 96))).save(tmp_path / "a.safetensors")
    assert "1x3x64x96" in run("profile", tmp_path / "a.safetensors")[1].out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["yolo"], "there is no model 'yolo'"),
        (["a.safetensors"], "no such weights file"),
        (["a.safetensors", "--set", "width=8"], "--set cannot change"),
        (["hsf-detr", "--trace", "best.safetensors"], "must end in .json"),
    ],
)
def test_profile_refuses_bad_arguments(run, arguments, message):
    assert message in run("profile", *arguments)[0]


def test_every_command_takes_a_runs_folder_and_a_bundled_name(run, dataset, weights, tmp_path):
    folder = tmp_path / "run.1"
    folder.mkdir()
    assert "holds no best.safetensors" in run("export", folder, "--out", tmp_path / "a.onnx")[0]
    weights.rename(folder / "best.safetensors")
    assert Detector.load(folder).class_names == ["car", "truck", "person"]
    assert "1x3x64x64" in run("profile", folder)[1].out
    assert "starter: " in run("profile", "starter", "--size", 64)[1].out
    assert run("evaluate", dataset, "--weights", folder)[0] == 0
    assert run("predict", dataset / "val", "--weights", folder, "--out", tmp_path / "out")[0] == 0
