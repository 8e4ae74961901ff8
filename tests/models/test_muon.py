import pytest
import torch

import uavkernels
from uavkernels.models.training.muon import Muon
from uavkernels.ops.training.newton_schulz import POLYNOMIAL, orthogonalise


def by_the_formula(matrix):
    a, b, c = POLYNOMIAL
    x = matrix.double() / (matrix.double().norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def test_orthogonalise_evens_the_singular_values():
    for stack in orthogonalise([100 * torch.randn(3, 8, 40), torch.randn(3, 40, 8)]):
        values = torch.linalg.svdvals(stack)
        assert 0.6 < values.min() < values.max() < 1.25


@pytest.fixture(params=["none", "bf16"])
def precision(request):
    earlier = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = request.param
    yield request.param
    torch.backends.mkldnn.matmul.fp32_precision = earlier


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_orthogonalise_is_newton_schulz_at_any_rank_and_size(precision, backend):
    fading = torch.randn(64, 64) * torch.logspace(0, -6, 64) @ torch.randn(64, 576)
    low_rank = torch.randn(96, 2) @ torch.randn(2, 50)
    matrices = [fading, low_rank, 1e-9 * fading[:40], 1e9 * torch.randn(9, 9), torch.zeros(8, 12)]
    with uavkernels.backend(backend):
        results = orthogonalise([matrix[None] for matrix in matrices])
    for matrix, found in zip(matrices, results, strict=True):
        expected = by_the_formula(matrix)
        assert (found[0] - expected).norm() <= 0.01 * expected.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == precision


def test_each_weight_gets_its_own_update_and_one_with_no_gradient_none():
    shapes = [(16, 8, 3, 3), (16, 72), (3, 8, 8), (16, 8, 3, 3), (40, 8, 1, 1), (8, 8)]
    weights = [torch.randn(shape) for shape in shapes]
    weights[0] = weights[0].to(memory_format=torch.channels_last)
    expected, momenta = [w.clone() for w in weights], [torch.zeros_like(w) for w in weights]
    muon = Muon([{"params": weights, "weight_decay": 0.5}], 0.1)
    for trained in ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 2, 4, 5]):  # As in a supernet.
        muon.zero_grad()
        for weight, wanted, momentum in ((weights[i], expected[i], momenta[i]) for i in trained):
            weight.grad = torch.randn_like(weight)
            direction = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
            matrix = direction.flatten(1) if weight.dim() == 4 else direction.flatten(0, -2)
            update = 0.2 * max(matrix.shape) ** 0.5 * by_the_formula(matrix).view(weight.shape)
            wanted.mul_(0.95).sub_(0.1 * update)
        muon.step()
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
