import gc
import signal
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.ops import extension

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Spares the garbage collector from walking all that torch imported, again and again."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def _require_the_extension():
    if extension.load_error:
        pytest.fail(extension.load_error)


@pytest.fixture(scope="session", autouse=True)
def _heed_ctrl_c():
    """A shell starts a background job with SIGINT ignored, but some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def write_tiny_set(folder):
    write_synthetic_set(folder, train=4, val=2, size=(128, 96))
    return folder


@pytest.fixture
def dataset(tmp_path):
    """A tiny COCO set that the test may change."""
    return write_tiny_set(tmp_path / "set")


@pytest.fixture
def blank_plots(monkeypatch):
    """For tests that look at no plot. Figures are built, but not drawn, which outlasts an epoch."""

    def save_blank(_, file, **__):
        Image.new("L", (1, 1)).save(file, "png")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Gives the folder of a tiny run on the same set, trained once for each choice of options.

    A test that changes the folder must copy it first. Its plot may be blank.
    """
    from .helpers import train_tiny  # The ops' tests do without the models' libraries.

    @cache
    def finished_run(**options):
        data = write_tiny_set(tmp_path_factory.mktemp("finished") / "set")
        return train_tiny(data, **options).weights.parent

    return finished_run
