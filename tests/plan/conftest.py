import pytest
import torch

from uavkernels.ops import extension

from ..neon.emulation import emulated, neon

ISAS = {isa.name: isa for isa in extension.instruction_sets if isa.supported}


@pytest.fixture(params=[*ISAS, *emulated("neon")])
def isa(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", ISAS.get(request.param) or neon())


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
