import sys
import warnings

import pytest

from uavkernels import cli
from uavkernels.models import Detector, create_model
from uavkernels.runtime import InferenceSettings

from ..helpers import TINY_MODEL


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command, and returns its exit status or message and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["uavkernels", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr()

    return run


@pytest.fixture
def weights(tmp_path):
    model = create_model("hsf-detr-nano", num_classes=3, **TINY_MODEL)
    detector = Detector(model, ["car", "truck", "person"], InferenceSettings(size=64, threshold=0))
    detector.save(tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"
