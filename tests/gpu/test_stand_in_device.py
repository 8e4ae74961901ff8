"""The stand-in for CUDA refuses what CUDA refuses, and waits where it waits."""

import pytest
import torch

from .stand_in_device import DeviceMismatchError, stand_in_cuda


def test_results_and_gradients_lie_where_their_inputs_do():
    with stand_in_cuda():
        layer = torch.nn.Linear(3, 2).to("cuda")
        out = layer(torch.ones(4, 3, device="cuda"))[1:] * torch.tensor(2.0)
        out.sum().backward()
        assert out.is_cuda
        assert layer.weight.grad.device.type == "cuda"
        assert out.cpu().is_cpu
        assert torch.zeros_like(out, device="cpu").is_cpu
        assert torch.ones(2).to(out).is_cuda


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.arange(3.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
    ],
)
def test_a_tensor_on_the_wrong_side_is_refused(fault):
    with stand_in_cuda(), pytest.raises(DeviceMismatchError):
        fault(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("work", "syncs"),
    [
        (lambda x: (x * 2).sum(), 0),
        (lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), 1),
        (lambda x: torch.ones(3).pin_memory().cuda(), 1),
        (lambda x: x.new_tensor([1, 2]), 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.sum()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.arange(2)], 1),
        (lambda x: x.nonzero(), 1),
    ],
)
def test_each_kind_of_wait_is_counted(work, syncs):
    with stand_in_cuda() as gpu:
        x = torch.ones(3, device="cuda")
        with gpu.counting() as counts:
            work(x)
    assert len(counts.syncs) == syncs
