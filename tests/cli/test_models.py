import re
from pathlib import Path

import pytest

from uavkernels.models import create_model, weights
from uavkernels.models.catalog import PRESETS
from uavkernels.models.weights import BUNDLED, load_weights, locate

from ..helpers import count


def test_every_preset_and_bundled_file_is_listed(run, monkeypatch):
    monkeypatch.setattr("uavkernels.cli.printing.console._width", 200)
    status, printed = run("models")
    assert status == 0
    rows = {name: cells for name, *cells in map(split_cells, printed.out.splitlines())}
    for name, preset in PRESETS.items():
        assert rows[name][0] == preset.purpose != ""
    nano = count(create_model("autouavformer-nano", num_classes=1).deployable())
    assert rows["autouavformer-nano"][2] == f"{nano / 1e6:.1f} M"
    assert rows["hsf-detr"][1] == "640x640 whole"
    for name, purpose in BUNDLED.items():
        classes = ", ".join(category.name for category in load_weights(locate(name))[1].classes)
        assert rows[name] == [purpose, classes, f"{locate(name).stat().st_size / 1e6:.1f} MB"]


def split_cells(line):
    return re.split(r"\s{2,}", line.strip())


def test_the_files_that_are_packaged_are_those_of_the_table():
    files = set(Path(weights.__file__).parent.glob("*.safetensors"))
    assert files == set(map(locate, BUNDLED))
    assert sum(file.stat().st_size for file in files) < 12e6


@pytest.mark.parametrize("name", ["aerial_thermal", "Starter", "starter.pt"])
def test_a_mistyped_name_is_answered_with_the_bundled_ones(run, dataset, name, monkeypatch):
    monkeypatch.chdir(dataset.parent)
    for command in (
        ["predict", dataset / "val", "--weights", name, "--out", "out"],
        ["evaluate", dataset, "--weights", name],
        ["train", dataset, "--weights", name],
        ["export", name, "--out", "a.onnx"],
        ["profile", name],
    ):
        message, _ = run(*command)
        assert name in message
        assert ", ".join(BUNDLED) in message
