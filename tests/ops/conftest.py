import pytest
import torch

import uavkernels
from uavkernels.ops import extension

ISAS = {isa.name: isa for isa in extension.instruction_sets if isa.supported}


@pytest.fixture(autouse=True)
def _prefill_outputs_with_nan():
    """In deterministic mode torch.empty fills with NaN, which shows any element left unwritten."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["reference", *(f"cpu-{name}" for name in ISAS)])
def backend(request, monkeypatch):
    """Runs the test on every back end and instruction set that this machine has."""
    name, _, isa = request.param.partition("-")
    if isa:
        monkeypatch.setattr(extension, "kernels", ISAS[isa])
    with uavkernels.backend(name):
        yield name
