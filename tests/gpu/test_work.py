"""Real work on a GPU, through the public functions. With no GPU, each does a tiny piece of it."""

import itertools
import json
import math
import signal

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from typer.testing import CliRunner

from uavkernels.cli import app
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.models import Detector, evaluate, train
from uavkernels.models.training.stepper import Stepper
from uavkernels.search import search

from ..helpers import LEAN_MODEL, TINY_AUTOUAVFORMER
from .stand_ins import DEVICE, HAS_GPU

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::uavkernels.errors.FallbackWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes") / "set"
    write_synthetic_set(folder, *((160, 24, (336, 336)) if HAS_GPU else (4, 2, (96, 96))))
    return folder


def options(name, **on_gpu):
    """A GPU takes the model as it is, and loads with worker processes."""
    if HAS_GPU:
        return {"device": str(DEVICE), "workers": 2, "progress": False, **on_gpu}
    tiny = LEAN_MODEL if name.startswith("hsf") else TINY_AUTOUAVFORMER
    return {"device": "cpu", "progress": False, "size": 64, "batch_size": 4, **tiny}


def losses(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [sum(row[name] for name in row if name.startswith("loss_")) for row in rows]


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
def test_a_cold_short_training_learns_and_scores_alike_on_the_cpu(name, scenes, tmp_path):
    result = train(scenes, name, tmp_path, epochs=20 if HAS_GPU else 1, **options(name))
    by_epoch = losses(tmp_path)
    assert math.isfinite(by_epoch[-1])
    if HAS_GPU:
        assert by_epoch[-1] < by_epoch[0]
        assert result.scores.ap50 > 0.02
    on_cpu = evaluate(scenes, result.weights, device="cpu", progress=False)
    assert on_cpu.ap50 == pytest.approx(result.scores.ap50, abs=0.02)


@pytest.mark.parametrize("name", ["hsf-detr", "autouavformer"])
def test_a_full_model_trains_in_bfloat16_and_resumes(name, scenes, tmp_path, monkeypatch):
    settings = options(name, size=320) | {"precision": "bfloat16", "epochs": 1}
    settings["batch_size"] = 4 if HAS_GPU else 2
    if not HAS_GPU:
        name += "-nano"
    step = Stepper.step
    with monkeypatch.context() as patch:  # Ctrl-C during the first step.
        patch.setattr(Stepper, "step", lambda *a: signal.raise_signal(signal.SIGINT) or step(*a))
        with pytest.raises(KeyboardInterrupt):
            train(scenes, name, tmp_path, **settings)
    assert (tmp_path / "checkpoint.safetensors").exists()
    result = train(scenes, name, tmp_path, resume=True, **settings)
    assert result.steps >= 2
    assert math.isfinite(losses(tmp_path)[-1])


def test_a_search_ends_with_weights_that_predict(scenes, tmp_path):
    name = "autouavformer-nano"
    lengths = {"supernet_epochs": 1, "finetune_epochs": 1, "calibration_inputs": 2}
    breeding = {"population": 2, "parents": 1, "generations": 1, "fitness_share": 0.3}
    result = search(scenes, name, tmp_path, **lengths, **breeding, **options(name))
    assert Detector.load(result.finetuned.weights, DEVICE).predict(scenes / "val", 0)[0].detections


def drone_in_the_sky(side, x, y):
    picture = Image.new("RGB", (side, side), (110, 150, 200))
    draw, dark = ImageDraw.Draw(picture), (40, 40, 45)
    draw.ellipse((x - 6, y - 4, x + 6, y + 4), dark)
    for way in (-1, 1):  # An arm with its motor and rotor, and a leg.
        draw.line((x, y, x + 16 * way, y - 2, x + 16 * way, y - 6), dark, 3)
        draw.line((x + 9 * way, y - 7, x + 23 * way, y - 7), dark)
        draw.line((x + 4 * way, y, x + 8 * way, y + 10), dark, 2)
    return picture.filter(ImageFilter.GaussianBlur(0.7))


@pytest.fixture(scope="module")
def drones(tmp_path_factory):
    """Drawn drones, labelled by the starter on the CPU."""
    folder = tmp_path_factory.mktemp("drones")
    (folder / "pictures").mkdir()
    on_cpu = Detector.load("starter", "cpu", runner="torch")
    count, side = (24, 384) if HAS_GPU else (1, 192)
    places = np.random.default_rng(0).integers(side // 4, 3 * side // 4, (count, 2))
    for index, (x, y) in enumerate(places.tolist()):
        drone_in_the_sky(side, x, y).save(folder / f"pictures/{index}.png")
    arguments = ["predict", str(folder / "pictures"), f"--out={folder / 'out'}", "--device=cpu"]
    assert CliRunner().invoke(app, [*arguments, "--save=coco", "--threshold=0.3"]).exit_code == 0
    return folder / "out" / "coco", evaluate(folder / "out" / "coco", on_cpu, progress=False)


@pytest.mark.parametrize(
    ("precision", "way"),
    [
        *itertools.product(("float32", "bfloat16", "float16"), ("plain", "replay")),
        ("float16", "compiled"),
    ],
)
def test_the_starter_scores_as_on_the_cpu(drones, precision, way):
    data, on_cpu = drones
    settings = {"cuda_graph": way != "plain", "compile": way == "compiled", "batch_size": 2}
    detector = Detector.load("starter", DEVICE, runner="torch", precision=precision, **settings)
    scores = evaluate(data, detector, progress=False)
    assert on_cpu.ap50 > 0.95
    assert scores.ap50 == pytest.approx(on_cpu.ap50, abs=0.05)
    if HAS_GPU and way != "plain":
        assert detector.runner._network._recordings
