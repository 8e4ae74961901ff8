"""Other people's models on the CPU, before and after `uavkernels.patch`."""

import copy

import pytest
import torch

import uavkernels
from uavkernels.workloads.comparison import relative_error

from .devices import bench_for
from .rounds import compare_models, on_our_clock


def dfine():
    transformers = pytest.importorskip("transformers")
    config = transformers.DFineConfig(tie_word_embeddings=False)
    return transformers.DFineForObjectDetection(config), 640, lambda out: out.last_hidden_state


def from_timm(name, **options):
    timm = pytest.importorskip("timm")
    return timm.create_model(name, **options), 224, lambda out: out


MODELS = {
    "transformers' D-FINE": dfine,
    "convmixer_1024_20_ks9_p14": lambda: from_timm("convmixer_1024_20_ks9_p14"),
    "convnext_tiny, kernel_sizes=31": lambda: from_timm(
        "convnext_tiny", kernel_sizes=31, ls_init_value=0.1
    ),
}


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.replace(" ", "_"))
@on_our_clock
def test_patch(benchmark, request, name, direction):
    bench = bench_for(False, request.config)
    torch.manual_seed(0)
    original, side, pick = MODELS[name]()
    patched, images = copy.deepcopy(original.eval()), torch.rand(1, 3, side, side)
    assert uavkernels.patch(patched)

    @torch.set_grad_enabled(direction == "with_backward")
    def run(model):
        out = pick(model(images))
        if out.requires_grad:
            out.sum().backward()
        return out.detach()

    # Near ties may put a detector's queries in another order.
    assert relative_error(*(run(model).sort(1).values for model in (patched, original))) < 1e-3
    calls = {"ours": lambda: run(patched), "unpatched": lambda: run(original)}
    compare_models(benchmark, name, f"patched, {direction.replace('_', ' ')}", bench, calls)
