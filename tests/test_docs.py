"""Every example in the docs runs, in order, page by page, on tiny data and tiny models."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import timm

from uavkernels import cli
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.models import Detector, InferenceSettings, create_model

from .data.ground_sets import lattice, painted, polygons, write_labels, write_raster
from .data.servers import encoded, grey_pictures, paced, serving
from .data.writers import write_set
from .helpers import TINY_AUTOUAVFORMER, TINY_MODEL, as_assignments, on_two_ranks, write_clip
from .models.test_sets import write_set as write_plain_set

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHRUNK = {
    "hsf-detr": TINY_MODEL | {"stage_depths": (1, 1, 1, 1), "neck_depth": 1, "decoder_layers": 1},
    "autouavformer": TINY_AUTOUAVFORMER | {"backbone": "hgnetv2_nano", "neck_depth": 1},
    "train": {"size": 64, "batch_size": 4},
    "search": {"population": 2, "generations": 0},
}
SHRUNK["hsf-detr"] |= {"local": False}  # An export with free sides takes a minute.
SHRUNK["autouavformer"] |= {"sr_width": 8, "sr_blocks": 1, "decoder_layers": 1}
SHRUNK["search"] |= {"size": 64, "depths": 1, "encoder_widths": 32, "min_parameters": 0}
SHRUNK["search"] |= {"fitness_share": 0.3, "calibration_inputs": 0, "max_parameters": 10**8}
# The names that the examples give to data sets, and the layout that each has.
DATA_SETS = {"VisDrone": "visdrone", "DOTA-v1.5": "dota", "UAVSwarm": "mot"}
DATA_SETS |= {"AI-TOD-v2": "coco", "DUT-Anti-UAV": "dut", "Det-Fly": "dut"}
# Those whose splits are not train and val. Det-Fly has only folders of flights.
SPLITS = {"VisDrone": ["train", "val", "test-dev"], "UAVSwarm": ["train", "test"]}
SPLITS |= dict.fromkeys(["AI-TOD-v2", "DUT-Anti-UAV"], ("train", "val", "test"))
SPLITS["Det-Fly"] = ["0" * length for length in range(1, 8)]


def examples(page):
    """Yields ("python", code), or a command's program and words. Options in brackets are given."""
    for language, code in re.findall(r"(?s)```(python|sh)\n(.*?)```", page.read_text()):
        if language == "python":
            yield "python", code
            continue
        for line in code.replace("\\\n", "").splitlines():
            words = shlex.split(re.sub(r" \[(.*?)\]", r" \1", line), comments=True)
            while words and "=" in words[0]:
                words.pop(0)  # A variable of the environment.
            if words:
                yield "script" if words[0] == "python" else words[0], words[1:]


def pages_with(*programs):
    return [
        pytest.param(page, id=page.name)
        for page in PAGES
        if any(program in programs for program, _ in examples(page))
    ]


def shrunk(command, *arguments):
    """Returns the command with a short run and a tiny model. Its own options come last, and win."""
    arguments = list(arguments)
    for option, value in {"--minutes": "0.002", "--epochs": "1"}.items():
        if option in arguments:
            arguments[arguments.index(option) + 1] = value
    if command == "demo":
        return [command, "--minutes=0.002", *arguments]
    if command not in ("train", "search"):
        return [command, *arguments]
    options = dict(SHRUNK[command])
    if command == "search" and "--minutes" not in arguments:
        options |= {"supernet_epochs": 1, "finetune_epochs": 1}
    if not {"--weights", "--config"} & set(arguments):
        model = arguments[arguments.index("--model") + 1]
        options |= SHRUNK["hsf-detr" if model.startswith("hsf") else "autouavformer"]
        if command == "train" and model.startswith("autouavformer"):
            options["architecture"] = "{1; 1; 2; 32; 1}"
    if "--pretrained" in arguments:
        options["backbone"] = "test_resnet"
    if command == "train" and not {"--minutes", "--epochs"} & set(arguments):
        arguments += ["--epochs", "1"]
    return [command, *as_assignments(options), *arguments]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Holds the files that the examples name."""
    root = tmp_path_factory.mktemp("docs")
    write_synthetic_set(root / "DATA", train=4, val=2, size=(96, 64))
    for name, layout in DATA_SETS.items():
        write_set(root / name, layout, SPLITS.get(name, ("train", "val")))
    plain_sets = {"SKY": "drone", "DUT-FRAMES": "drone", "DUT-TILES": "uav", "HALMSTAD": "bird"}
    plain_sets["CLIP-FRAMES"] = "aircraft"
    for shade, (name, label) in enumerate(plain_sets.items()):
        write_plain_set(root / name, [label], shade, count=2, slack=6)
    for name in ("photos", "SOURCE"):
        shutil.copytree(root / "DATA" / "val", root / name)
    shutil.copy(min((root / "photos").iterdir()), root / "photo.jpg")
    (root / "flights" / "monday").mkdir(parents=True)
    for name in ("clip.mp4", "flight.mp4", "flights/monday/a.mp4"):
        write_clip(root / name, 2)
    trees = lattice(stop=128, pitch=24, side=12)
    shutil.copy(write_raster(root / "survey" / "ortho.tif", painted(trees, 128)), root)
    write_labels(root / "survey" / "trees.geojson", polygons(trees, **{"class": "tree"}))
    write_labels(root / "fields.geojson", polygons([(0, 0, 64, 128)], name="west"))
    (root / "results.json").write_text("[]")
    (root / "run").mkdir()
    model = create_model("hsf-detr-nano", num_classes=3, **TINY_MODEL)
    settings = InferenceSettings(size=64, threshold=0)
    Detector(model, ["car", "truck", "person"], settings).save(root / "run" / "best.safetensors")
    return root


@pytest.fixture
def workplace(page, template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    text = page.read_text()
    if re.search(r"--out run\b(?!/)", text):
        shutil.rmtree("run")
    if "checkpoints/dfine" in text:
        from .models.test_finetuning import d_fine

        d_fine().save_pretrained("checkpoints/dfine")
    if "UAV=drone" in text:
        shutil.copytree("DUT-Anti-UAV", "DRONES")
        for file in Path("DRONES").rglob("*.xml"):
            file.write_text(re.sub("car|bus", "UAV", file.read_text()))
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    # `bench` would stop this process from ever returning memory.
    monkeypatch.setattr("uavkernels.workloads.devices.keep_freed_memory", lambda **_: None)


def run(arguments, monkeypatch):
    """A camera in an example is played by a server on the loopback address."""
    if any("camera.local" in word for word in arguments):
        with serving(paced(encoded(grey_pictures(10**4), "h264"))) as server:
            on_loopback = [word.replace("camera.local", server.place) for word in arguments]
            run([*on_loopback, "--duration=0.2"], monkeypatch)
        return
    monkeypatch.setattr(sys, "argv", ["uavkernels", *shrunk(*arguments)])
    with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
        cli.main()
    assert stopped.value.code == 0, arguments


@pytest.mark.parametrize("page", pages_with("python", "uavkernels"))
def test_examples(page, workplace, monkeypatch):
    for program, example in examples(page):
        if program == "python":
            exec(example, {})
        elif program == "uavkernels" and example[0] != "demo":
            run(example, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("torchrun", "script") + pages_with("pip"))
def test_examples_that_start_other_programs(page, workplace, monkeypatch):
    """An install is tried as far as pip goes without changing this environment."""
    for program, example in examples(page):
        if program == "uavkernels":
            run(example, monkeypatch)
        elif program == "python":
            exec(example, {})
        elif program == "torchrun":
            own = example[example.index("uavkernels") + 1 :]
            on_two_ranks("-m", "uavkernels", *shrunk(*own), "--device=cpu")
        elif program == "script":
            subprocess.run([sys.executable, ROOT / example[0], *example[1:], "--help"], check=True)
        elif program == "pip":
            target = example[-1]
            pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", target]
            subprocess.run(pip, cwd=ROOT, check=True)


@pytest.mark.parametrize("page", pages_with("make", "pytest"))
def test_examples_of_make_and_pytest_name_what_exists(page, pytestconfig):
    """They would run this suite again, or the benchmarks."""
    for program, example in examples(page):
        if program == "make":
            environment = os.environ | {"MAKEFLAGS": ""}
            subprocess.run(["make", "--dry-run", *example], cwd=ROOT, env=environment, check=True)
        elif program == "pytest":
            for option in (word for word in example if word.startswith("--")):
                pytestconfig.getoption(option)


def test_no_example_is_left_out():
    programs = {program for page in PAGES for program, _ in examples(page)}
    assert programs <= {"python", "uavkernels", "torchrun", "script", "pip", "make", "pytest"}


def test_the_page_of_options_is_current_and_describes_each():
    page = runpy.run_path(ROOT / "docs" / "write_options.py")["page"]()
    assert page == (ROOT / "docs" / "options.md").read_text(), "run make format"
    assert "` |  |" not in page
