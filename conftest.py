"""`pytest` runs the tests, and `pytest --benchmark` runs the benchmarks in their place."""

import os
from pathlib import Path

import torch

# Triton reads this as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For deterministic mode.

BENCHMARKS = Path(__file__).parent / "benchmarks"


def batch_size(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks, not the tests")
    parser.addoption("--dry-run", action="store_true", help="run the GPU benchmarks on the CPU")
    parser.addoption("--no-compile", action="store_true", help="leave out the compiled rival")
    parser.addoption("--batch", type=batch_size, help="the batch size of the ops' benchmarks")
    types = ["float32", "bfloat16", "float16"]
    parser.addoption("--dtype", choices=types, help="the type of the ops' benchmarks")


def pytest_collection_modifyitems(config, items):
    timing = config.getoption("--benchmark")
    unwanted = [item for item in items if item.path.is_relative_to(BENCHMARKS) != timing]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if item.path.is_relative_to(BENCHMARKS) == timing]
