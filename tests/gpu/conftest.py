import pytest

from .stand_ins import HAS_GPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")
