"""Other people's models on the CPU, before and after `uavkernels.patch`."""

import copy

import pytest
import torch

import uavkernels
from uavkernels.workloads.comparison import relative_error

from .devices import bench_for
from .rounds import compare_models, on_our_clock


def from_transformers(family, head="ForObjectDetection", **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(tie_word_embeddings=False, **options)
    model = getattr(transformers, f"{family}{head}")(config)
    if family == "Mask2Former":
        return model, 640, lambda out: out.transformer_decoder_last_hidden_state
    return model, 640, lambda out: out.last_hidden_state


def deformable_detr():
    backbone = pytest.importorskip("transformers").ResNetConfig(out_indices=[2, 3, 4])
    return from_transformers("DeformableDetr", backbone_config=backbone)


def from_timm(name, **options):
    timm = pytest.importorskip("timm")
    return timm.create_model(name, **options), 224, lambda out: out


MODELS = {
    "transformers' D-FINE": lambda: from_transformers("DFine"),
    "transformers' RT-DETR": lambda: from_transformers("RTDetr"),
    "transformers' RT-DETRv2": lambda: from_transformers("RTDetrV2"),
    "transformers' Deformable DETR": deformable_detr,
    "transformers' Mask2Former": lambda: from_transformers("Mask2Former", head="Model"),
    "inception_next_tiny": lambda: from_timm("inception_next_tiny", ls_init_value=0.1),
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
