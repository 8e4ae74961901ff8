import copy

import pytest
import torch
import transformers

from uavkernels import nn, ops
from uavkernels.nn.convolution import fuse_activation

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


SHAPES = [(5, 9), (3, 4), (2, 1)]


@pytest.mark.parametrize("coordinates", [2, 4])
@pytest.mark.parametrize("levels", [(), (1,), (3,)], ids=["shared", "one for all", "one for each"])
def test_references_mean_what_they_do_in_deformable_detr(coordinates, levels):
    source = transformers.models.deformable_detr.modeling_deformable_detr
    config = transformers.DeformableDetrConfig(d_model=16, num_feature_levels=3)
    theirs = randomise(source.DeformableDetrMultiscaleDeformableAttention(config, 4, 2)).double()
    ours = nn.MultiScaleDeformableAttention(16, 4, [2, 2, 2]).double()
    ours.load_state_dict(theirs.state_dict())
    shapes = (2, 3, 16), (2, 3, *levels, coordinates), (2, 59, 16)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    queries, references, tokens = inputs

    found = ours(queries, references, tokens, SHAPES)
    expected, _ = theirs(
        queries,
        encoder_hidden_states=tokens,
        reference_points=references.view(2, 3, -1, coordinates).expand(-1, -1, 3, -1),
        spatial_shapes=torch.tensor(SHAPES),
        spatial_shapes_list=SHAPES,
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected))
    )


def test_each_level_keeps_its_own_reference_point_and_pixel_size():
    module = nn.MultiScaleDeformableAttention(4, heads=1, points=[1, 2])
    references = torch.tensor([[[[0.1, 0.2], [0.5, 0.6]]]])
    locations, _ = module.sampling_points(torch.ones(1, 1, 4), references, [(5, 10), (2, 20)])
    # The one head starts on the x axis, at 1, 2, ... pixels.
    expected = torch.tensor([[0.2, 0.2], [0.55, 0.6], [0.6, 0.6]])
    torch.testing.assert_close(locations[0, 0, 0], expected)


@pytest.mark.parametrize(
    "shape",
    [(2, 5, 1), (2, 5, 3), (2, 5, 6), (5, 4), (2, 4, 4), (3, 5, 2), (2, 5, 2, 2), (2, 5, 3, 2, 2)],
    ids=str,
)
def test_references_of_any_other_shape_are_refused(shape):
    module = nn.MultiScaleDeformableAttention(8, 2)
    with pytest.raises(ValueError, match=r"boxes must have shape \(2, 5, n\) or \(2, 5, 3, n\)"):
        module(torch.rand(2, 5, 8), torch.rand(shape), torch.rand(2, 59, 8), SHAPES)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"stride": (2, 2)},
        {"stride": (1, 2)},
        {"padding": (0, 1)},
        {"padding": "same"},
        {"dilation": (2, 2)},
        {"padding_mode": "reflect"},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_fused_convolution_obeys_later_changes(changes):
    conv, x = torch.nn.Conv2d(3, 4, 3, padding=1), torch.randn(1, 3, 8, 9)
    fused, rest = fuse_activation(conv, torch.nn.ReLU())
    assert (type(conv), type(rest)) == (torch.nn.Conv2d, torch.nn.Identity)
    for layer in (conv, fused):
        vars(layer).update(changes)
    torch.testing.assert_close(fused(x), conv(x).relu())


LAYERS = {
    nn.DeformableGridSample: (),
    nn.FFTChannelAttention: (3,),
    nn.MultiKernelDepthwiseConv2d: (3, [3, (1, 5)]),
    nn.MultiScaleDeformableAttention: (8, 2),
    nn.SlicedAttention: (6,),
    nn.SlicedLayerNorm: (6,),
    nn.SlicedLinear: (6, 4),
}


@pytest.mark.parametrize("name", nn.__all__)
def test_a_layer_can_be_built_without_memory_and_initialised_later(name):
    kind = getattr(nn, name)
    late = kind(*LAYERS[kind], device="meta", dtype=torch.float64)
    assert all(p.is_meta and p.dtype == torch.float64 for p in late.parameters())
    for parameter in late.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(1)
    late.reset_parameters()

    torch.manual_seed(1)
    usual = kind(*LAYERS[kind], dtype=torch.float64)
    if kind is nn.MultiScaleDeformableAttention:  # Its linear maps draw numbers as they are built.
        torch.manual_seed(1)
        usual.reset_parameters()
    torch.testing.assert_close(late.state_dict(), usual.state_dict(), rtol=0, atol=0)
