import copy
import math
import pickle

import pytest
import timm
import torch
from torch import nn

import uavkernels

from ..helpers import randomise
from ..ops.harness import Recorder
from .patched import assert_patch_keeps_everything, results


@pytest.mark.parametrize(
    ("options", "is_swapped"),
    [
        ({}, True),
        ({"padding": "same", "bias": False}, True),
        ({"dilation": 2, "padding": 4}, True),
        ({"kernel_size": (3, 11), "padding": (1, 5)}, True),
        ({"kernel_size": (1, 7), "padding": (0, 3)}, True),
        ({"kernel_size": (11, 1), "padding": (5, 0)}, False),
        ({"kernel_size": 3, "padding": 1}, False),
        ({"padding": 1}, False),
        ({"padding": "valid"}, False),
        ({"stride": 2}, False),
        ({"dilation": (1, 2), "padding": "same"}, False),
        ({"kernel_size": 4, "padding": "same"}, False),
        ({"padding_mode": "reflect"}, False),
        ({"out_channels": 12}, False),
        ({"groups": 3}, False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_only_plain_depthwise_convolutions_are_swapped(options, is_swapped):
    usual = {"in_channels": 6, "out_channels": 6, "kernel_size": 5, "padding": 2, "groups": 6}
    swaps = assert_patch_keeps_everything(nn.Conv2d(**usual | options), torch.randn(2, 6, 9, 12))
    assert bool(swaps) == is_swapped


def test_a_convolution_with_its_own_behaviour_is_left_alone():
    convs = nn.ModuleList(nn.Conv2d(4, 4, 5, padding=2, groups=4) for _ in range(2))
    nn.utils.parametrizations.weight_norm(convs[0])
    convs[1].forward = torch.neg
    assert str(uavkernels.patch(convs)) == "nothing was swapped"


@pytest.mark.parametrize(("side", "size", "calls"), [(5, 400, 0), (9, 8, 0), (9, 200, 1)])
@torch.no_grad()
def test_prediction_takes_our_kernel_only_where_it_is_faster(side, size, calls):
    conv = nn.Conv2d(4, 4, side, padding="same", groups=4)
    uavkernels.patch(conv)
    with Recorder() as recorder:
        conv(torch.randn(1, 4, size, size))
        assert conv(torch.randn(4, size, size)).shape == (4, size, size)
    assert len(recorder.calls) == calls


def test_a_patched_model_keeps_its_hooks_and_can_be_pickled():
    conv, x = nn.Conv2d(4, 4, 5, padding=2, groups=4), torch.randn(1, 4, 5, 5)
    with conv.register_forward_hook(lambda *call: 0 * call[2]):
        assert uavkernels.patch(conv)
        assert not conv(x).any()
    assert torch.equal(pickle.loads(pickle.dumps(conv))(x), conv(x))


def new_parameter(*shape):
    return nn.Parameter(torch.arange(math.prod(shape)).sin().view(shape))


LATER_CHANGES = {
    "stride": ({"stride": (2, 2)}, 0),
    "stride as a number": ({"stride": 2}, 0),
    "padding": ({"padding": (1, 2)}, 0),
    "valid padding": ({"padding": "valid"}, 0),
    "dilation": ({"dilation": (2, 2)}, 0),
    "dilation as a number": ({"dilation": 2, "padding": 4}, 0),
    "one dilation": ({"dilation": (1, 2), "padding": "same"}, 0),
    "dilation and padding": ({"dilation": (2, 2), "padding": (4, 4)}, 1),
    "padding mode": ({"padding_mode": "circular"}, 0),
    "groups": ({"groups": 2, "weight": new_parameter(4, 2, 5, 5)}, 0),
    "more outputs": ({"weight": new_parameter(8, 1, 5, 5), "bias": None}, 0),
    "larger weight": ({"weight": new_parameter(4, 1, 7, 7)}, 0),
    "even weight": ({"weight": new_parameter(4, 1, 6, 6), "padding": (3, 3)}, 0),
    "weight and padding": ({"weight": new_parameter(4, 1, 7, 5), "padding": (3, 2)}, 1),
    "bias": ({"bias": new_parameter(4)}, 1),
    "no bias": ({"bias": None}, 1),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_patched_convolution_obeys_later_changes(change):
    original, x = nn.Conv2d(4, 4, 5, padding=2, groups=4), torch.randn(2, 4, 11, 12)
    patched, (settings, calls) = copy.deepcopy(original), LATER_CHANGES[change]
    uavkernels.patch(patched)
    patched(x)
    for conv in (original, patched):
        for name, value in copy.deepcopy(settings).items():
            setattr(conv, name, value)
    found, found_calls = results(patched, x)
    torch.testing.assert_close(found, results(original, x)[0])
    assert found_calls == calls


def test_a_later_parametrisation_is_computed_once_a_call():
    original, x = nn.Conv2d(4, 4, 5, padding=2, groups=4), torch.randn(1, 4, 6, 6)
    patched, readings = copy.deepcopy(original), []
    uavkernels.patch(patched)
    for conv in (original, patched):
        nn.utils.parametrizations.weight_norm(conv)
    patched.parametrizations.weight.register_forward_hook(lambda *_: readings.append(1))
    assert torch.equal(patched(x), original(x))
    assert len(readings) == 1


def sparse_map(kind):
    x = torch.zeros(1, 4, 64, 70)
    if kind == "small beside huge":
        x += 1e-6
    x[..., 5:8, 4:9] = {"a blob": torch.rand(3, 5), "counts": 3, "small beside huge": 1e6}[kind]
    return x


@pytest.mark.parametrize("kernel", [(11, 11), (13, 13), (31, 31), (5, 51)], ids=str)
@pytest.mark.parametrize("kind", ["a blob", "counts", "small beside huge"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_box_filter_keeps_its_zeros_and_its_small_values(kernel, kind, layout):
    original = nn.Conv2d(4, 4, kernel, padding="same", groups=4, bias=False)
    nn.init.ones_(original.weight)
    patched, x = copy.deepcopy(original), sparse_map(kind).to(memory_format=layout)
    uavkernels.patch(patched)

    def output_and_gradients(conv):
        inputs = x.to(conv.weight.dtype).requires_grad_()
        out = conv(inputs)
        return out, *torch.autograd.grad(out, [inputs, conv.weight], inputs.detach())

    with Recorder() as recorder:
        found = output_and_gradients(patched)
    assert len(recorder.calls) == 2
    # With no absolute tolerance, a zero must be exact and a small value must keep its digits.
    for ours, exact in zip(found, output_and_gradients(original.double()), strict=True):
        torch.testing.assert_close(
            ours.double(), exact, rtol=0 if kind == "counts" else 1e-4, atol=0
        )


TOOLS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "export": torch.no_grad()(
        lambda model, x: torch.export.export(
            model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch", max=64)}]
        ).module()(x)
    ),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x),
    "grad": lambda model, x: torch.func.grad(lambda y: model(y).square().sum())(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "double": lambda model, x: model.double()(x.double()),
    "channels-last": lambda model, x: model.to(memory_format=torch.channels_last)(x),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools_take_a_patched_model_as_the_original(tool):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 31, padding=15, groups=8)), torch.randn(2, 8, 10, 10)
    patched = copy.deepcopy(model)
    assert uavkernels.patch(patched)
    torch.testing.assert_close(TOOLS[tool](patched, x), TOOLS[tool](model, x), check_stride=True)


def test_a_timm_model():
    model = randomise(timm.create_model("convnext_atto", kernel_sizes=13, depths=(1, 1, 1, 1)))
    swaps = assert_patch_keeps_everything(model, torch.rand(1, 3, 64, 64))
    assert str(swaps) == "4 x 13x13 depthwise convolution"


def test_inception_nexts_rows_are_swapped_but_not_its_columns():
    model = randomise(timm.create_model("inception_next_atto", depths=(1, 1, 1, 1)))
    swaps = assert_patch_keeps_everything(model, torch.rand(1, 3, 64, 64))
    assert str(swaps) == "4 x 1x9 depthwise convolution, when trained on a CPU"


@pytest.mark.parametrize(
    ("width", "layout", "calls"),
    [
        (11, torch.contiguous_format, 1),
        (9, torch.contiguous_format, 0),
        (11, torch.channels_last, 0),
    ],
)
@torch.no_grad()
def test_prediction_takes_our_kernel_for_long_planar_strips(width, layout, calls):
    original = nn.Conv2d(12, 12, (1, width), padding="same", groups=12)
    patched, x = copy.deepcopy(original), torch.randn(2, 24, 20, 20).to(memory_format=layout)
    assert uavkernels.patch(patched)
    with Recorder() as recorder:
        torch.testing.assert_close(patched(x[:, 12:]), original(x[:, 12:]))
    assert len(recorder.calls) == calls


def test_unpatch_keeps_a_later_parametrisation_and_leaves_copies_patched():
    conv, x = nn.Conv2d(4, 4, 5, padding=2, groups=4), torch.randn(1, 4, 6, 6)
    uavkernels.patch(conv)
    nn.utils.parametrizations.weight_norm(conv)
    twin = copy.deepcopy(conv)
    assert uavkernels.unpatch(conv) == [""]
    assert type(conv).__name__ == "ParametrizedConv2d"
    assert torch.equal(conv(x), twin(x))
    assert type(nn.utils.parametrize.remove_parametrizations(conv, "weight")) is nn.Conv2d
    assert uavkernels.unpatch(twin) == [""]


def test_an_unpatched_model_can_be_scripted_and_exports_no_op_of_ours():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 11, padding=5, groups=4)), torch.randn(1, 4, 6, 6)
    uavkernels.patch(model)
    assert "uavkernels" in str(torch.export.export(model, (x,)).graph)
    assert uavkernels.unpatch(model) == ["0"]
    assert "uavkernels" not in str(torch.export.export(model, (x,)).graph)
    assert torch.equal(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("function", [uavkernels.patch, uavkernels.unpatch])
def test_only_a_module_can_be_patched(function):
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        function("resnet18")


@pytest.mark.parametrize("name", ["DepthwiseConv2d", "RTDetrSampling", "_dfine_sampling"])
def test_what_the_release_swapped_in_is_found_by_a_stored_model(name):
    assert callable(pickle.loads(f"cuavkernels.nn.patching\n{name}\n.".encode()))
