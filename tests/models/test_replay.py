import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uavkernels.models import create_model
from uavkernels.ops.constants import cached_table


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano", "rt-detr-r18"])
@torch.no_grad()
def test_a_second_call_holds_nothing_that_a_cuda_graph_cannot(name, monkeypatch):
    """A meta tensor, like a capture, can't be read back. Nor may anything come from the host."""
    model, images = create_model(name).fuse().to("meta"), torch.rand(1, 3, 100, 150, device="meta")
    model(images)
    tables, from_host = cached_table.cache_info().misses, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            from_host.extend(op for tensor in tensors if tensor.is_cpu)
            return op(*args, **(kwargs or {}))

    for owner, function in ((torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor")):
        monkeypatch.setattr(owner, function, lambda *_, **__: pytest.fail("copied from the host"))
    with Watch():
        model(images)
    assert (from_host, cached_table.cache_info().misses) == ([], tables)
