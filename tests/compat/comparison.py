"""Compares a drop-in with its original."""

import torch
from hypothesis import strategies as st

from ..ops.harness import LAYOUTS, Recorder

layouts = st.sampled_from(list(LAYOUTS.values()))
seeds = st.integers(0, 2**16)


def results(function, tensors, lay_out_gradient=lambda grad: grad):
    """The output and the gradient of each tensor."""
    tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    out = function(**tensors)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    gradients = torch.autograd.grad(out, list(tensors.values()), lay_out_gradient(grad))
    return {"output": out.detach(), **dict(zip(tensors, gradients, strict=True))}


def assert_same(ours, original, tensors, lay_out_gradient=lambda grad: grad):
    """Return whether one of our kernels ran."""
    with Recorder() as recorder:
        found = results(ours, tensors, lay_out_gradient)
    expected = results(original, tensors, lay_out_gradient)
    assert found["output"].is_contiguous()
    for name, wanted in expected.items():
        size = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(
            found[name],
            wanted,
            rtol=0,
            atol=1e-4 * max(size, 1),
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return bool(recorder.calls)


def kept_bytes(call):
    """The size of the tensors that a call keeps for its backward pass."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(kept.values())
