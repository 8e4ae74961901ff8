import copy

import pytest
import torch

from uavkernels import nn, ops

from ..helpers import randomise


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("identity", [False, True])
def test_merged_branches_give_the_same_output(bias, identity):
    module = nn.MultiKernelDepthwiseConv2d(
        5, [3, (1, 9), (5, 3)], dilations=[3, 1, 2], bias=bias, identity=identity
    )
    merged, x = copy.deepcopy(module).merge(), torch.randn(2, 5, 11, 12)
    assert [weight.shape for weight in merged.weights] == [(5, 1, 9, 9)]
    torch.testing.assert_close(merged(x), module(x))


def test_one_branch_is_a_depthwise_convolution():
    convolution = torch.nn.Conv2d(4, 4, 5, padding=2, groups=4)
    torch.manual_seed(0)
    x = torch.arange(144.0).view(1, 4, 6, 6).sin()
    torch.testing.assert_close(nn.MultiKernelDepthwiseConv2d(4, [5])(x), convolution(x))


def test_fft_attention_starts_as_the_identity():
    module, (x, weight, value) = nn.FFTChannelAttention(3), torch.randn(3, 1, 3, 4, 5)
    assert torch.equal(module(x, weight), x)
    expected = ops.fft_channel_attention(
        x, weight, randomise(module).alpha, module.beta, value=value
    )
    assert torch.equal(module(x, weight, value), expected)


def test_grid_sample_shifts_gates_and_adds():
    x, offsets = torch.arange(3.0).view(1, 1, 1, 3), torch.tensor([0.5, 0]).view(1, 2, 1, 1)
    out = nn.DeformableGridSample()(x, offsets.expand(1, 2, 1, 3), torch.full_like(x, 2), add_to=x)
    assert out.flatten().tolist() == [1, 4, 4]


def test_deformable_attention_starts_inside_its_box():
    module = nn.MultiScaleDeformableAttention(16, heads=4, points=[3, 6])
    tokens = torch.randn(1, 16 * 16 + 8 * 8, 16, requires_grad=True)
    box = torch.tensor([[[0.25, 0.25, 0.25, 0.25]]])
    module(torch.randn(1, 1, 16), box, tokens, [(16, 16), (8, 8)]).sum().backward()
    rows, columns = tokens.grad[0, :256].abs().sum(-1).view(16, 16).nonzero().T
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (1, 6, 1, 6)
