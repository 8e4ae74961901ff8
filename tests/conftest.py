import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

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


@pytest.fixture
def dataset(tmp_path):
    """A tiny COCO set that the test may change."""
    write_synthetic_set(tmp_path / "set", train=4, val=2, size=(128, 96))
    return tmp_path / "set"
