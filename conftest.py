"""`pytest` runs the tests, and `pytest --benchmark` runs the benchmarks in their place."""

from pathlib import Path

BENCHMARKS = Path(__file__).parent / "benchmarks"


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks, not the tests")


def pytest_collection_modifyitems(config, items):
    timing = config.getoption("--benchmark")
    unwanted = [item for item in items if item.path.is_relative_to(BENCHMARKS) != timing]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if item.path.is_relative_to(BENCHMARKS) == timing]
