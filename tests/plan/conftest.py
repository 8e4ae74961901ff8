import pytest
import torch

from uavkernels.ops import extension

ISAS = {isa.name: isa for isa in extension.instruction_sets if isa.supported}


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", ISAS[request.param])


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
