"""Compares a patched model with its original."""

import copy
import inspect

import torch

import uavkernels

from ..ops.harness import Recorder


def make_up(model):
    """Each module's class, the names of its attributes, and the functions among them."""
    return [
        (type(module), {k: v if inspect.isroutine(v) else None for k, v in vars(module).items()})
        for module in model.modules()
    ]


def results(model, *inputs, pick=lambda out: out):
    """The output, every gradient, and how many calls reached our kernels."""
    model.zero_grad()
    with Recorder() as recorder:
        out = pick(model(*inputs))
    out.square().mean().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (out.detach(), grads), len(recorder.calls)


def assert_patch_keeps_everything(model, x, **options):
    model = model.eval()
    patched, before = copy.deepcopy(model), model.state_dict()
    swaps = uavkernels.patch(patched)
    assert list(patched.state_dict()) == list(before)
    (out, grads), calls = results(patched, x, **options)
    (wanted, wanted_grads), _ = results(model, x, **options)
    assert calls == len(swaps)
    torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-4)
    found, expected = (
        torch.cat([g.flatten() for g in each.values()]) for each in (grads, wanted_grads)
    )
    assert (found - expected).norm() <= 1e-3 * expected.norm()
    assert uavkernels.patch(patched) == {}
    assert uavkernels.unpatch(patched) == list(swaps)
    assert make_up(patched) == make_up(model)
    return swaps
