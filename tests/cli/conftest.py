import shutil
import sys
import warnings

import pytest
import torch

from uavkernels import cli
from uavkernels.models import Detector, create_model
from uavkernels.runtime import InferenceSettings

from ..helpers import LEAN_MODEL


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command, and returns its exit status or message and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["uavkernels", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def original_weights(tmp_path_factory):
    torch.manual_seed(0)
    model = create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL)
    detector = Detector(model, ["car", "truck", "person"], InferenceSettings(size=64, threshold=0))
    detector.save(path := tmp_path_factory.mktemp("weights") / "w.safetensors")
    return path


@pytest.fixture
def weights(original_weights, tmp_path):
    """A weights file that the test may change."""
    return shutil.copyfile(original_weights, tmp_path / original_weights.name)
