import pytest
import torch

import uavkernels
from uavkernels.ops import extension
from uavkernels.ops.gpu.availability import GPU_BACKENDS, why_absent

from ..gpu.stand_ins import DEVICE, HAS_GPU, emulate_cuda, hurry_the_interpreter, send_ops_to_gpu
from ..neon.emulation import emulated, neon

ISAS = {isa.name: isa for isa in extension.instruction_sets if isa.supported}
ON_CPU = [*(f"cpu-{name}" for name in ISAS), *emulated("cpu-neon")]
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]


def _is_a_repeat(test):
    """`quick(name=[values], ...)` picks a test's cases for `make test`, and several marks add up.

    With `on="triton"` it limits that back end alone, whose interpreter is slow. A real GPU runs
    every case.
    """
    marks = [dict(mark.kwargs) for mark in test.iter_markers("quick")]
    if not marks:
        return False
    case = test.callspec.params
    if HAS_GPU and case.get("backend") in GPU_BACKENDS:
        return False
    choices = [mark for mark in marks if mark.pop("on", None) in (None, case.get("backend"))]
    return bool(choices) and not any(
        all(case[name] in values for name, values in choice.items()) for choice in choices
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for test in filter(_is_a_repeat, items):
        test.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _prefill_outputs_with_nan():
    """In deterministic mode torch.empty fills with NaN, which shows any element left unwritten."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


def _prepare_gpu_backend(name, test, monkeypatch):
    if reason := why_absent(name, DEVICE):
        pytest.skip(reason)
    if HAS_GPU:
        send_ops_to_gpu(monkeypatch)
    elif name == "cuda":
        emulate_cuda(monkeypatch)
    elif test.get_closest_marker("large"):
        pytest.skip("too large for Triton's interpreter")
    elif torch.bfloat16 in test.callspec.params.values():
        pytest.skip("Triton's interpreter miscomputes bfloat16")
    else:
        hurry_the_interpreter(monkeypatch)


@pytest.fixture(params=["reference", *ON_CPU, *ON_GPU])
def backend(request, monkeypatch):
    """Runs the test on every back end and instruction set. With no GPU, Triton's kernels are
    interpreted and CUDA's are compiled for the host."""
    name, _, isa = request.param.partition("-")
    if isa:
        monkeypatch.setattr(extension, "kernels", ISAS.get(isa) or neon())
    if name in GPU_BACKENDS:
        _prepare_gpu_backend(name, request.node, monkeypatch)
    with uavkernels.backend(name):
        yield name
