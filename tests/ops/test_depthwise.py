from unittest.mock import Mock

import pytest
import torch

import uavkernels
from uavkernels import ops
from uavkernels.ops import extension
from uavkernels.ops.depthwise import gpu

from .conftest import ISAS
from .harness import LAYOUTS, assert_matches_reference, depthwise

BRANCHES = {
    "3+5+7": ([(3, 3), (5, 5), (7, 7)], None),
    "five to 31x31": ([(1, 1), (1, 31), (31, 1), (31, 31), (5, 5)], None),
    "dilated 13x13": ([(13, 13), (5, 5), (7, 7), (3, 3), (3, 3), (3, 3)], [1, 1, 2, 3, 4, 5]),
    "a cross": ([(1, 31), (31, 1)], None),
    "coprime dilations": ([(3, 3), (3, 3), (3, 3)], [1, 12, 37]),
    **{f"lone {h}x{w}": ([(h, w)], None) for h, w in [(1, 1), (3, 3), (5, 5), (7, 3), (1, 7)]},
}


@pytest.mark.parametrize("branches", BRANCHES)
@pytest.mark.parametrize(
    "shape", [pytest.param((1, 17, 40, 43), marks=pytest.mark.large), (2, 5, 2, 3), (1, 1, 1, 1)]
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.quick(
    on="triton",
    branches=["five to 31x31", "lone 7x3"],
    shape=[(2, 5, 2, 3)],
    layout=["channels_last"],
)
@pytest.mark.quick(on="triton", branches=["3+5+7"], shape=[(1, 1, 1, 1)], layout=["contiguous"])
def test_branch_sets(backend, branches, shape, layout):
    call = depthwise(shape, *BRANCHES[branches])
    assert_matches_reference(call.map(lambda _, tensor: LAYOUTS[layout](tensor)), layout)


@pytest.mark.parametrize("branches", ["five to 31x31", "dilated 13x13"])
@pytest.mark.parametrize(
    "shape", [(2, 3, 11, 21), pytest.param((3, 40, 33, 48), marks=pytest.mark.large)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["contiguous", "channel_slice"])
@pytest.mark.quick(shape=[(2, 3, 11, 21)], branches=["five to 31x31"])
@pytest.mark.quick(branches=["dilated 13x13"], dtype=[torch.bfloat16], layout=["channel_slice"])
def test_large_kernels_in_half_precision(backend, branches, shape, dtype, layout):
    call = depthwise(shape, *BRANCHES[branches])
    assert_matches_reference(call.map(lambda _, tensor: LAYOUTS[layout](tensor.to(dtype))), layout)


@pytest.mark.large
@pytest.mark.parametrize("kernel", [(31, 31), (13, 13), (9, 51), (45, 5)])
@pytest.mark.parametrize("shape", [(2, 3, 21, 24), (1, 18, 7, 81), (1, 2, 141, 203)])
@pytest.mark.quick(shape=[(2, 3, 21, 24), (1, 18, 7, 81)])
@pytest.mark.quick(kernel=[(13, 13)])
def test_large_kernels_over_several_pieces_and_bands(backend, kernel, shape):
    assert_matches_reference(depthwise(shape, [kernel]))


@pytest.mark.large
@pytest.mark.parametrize("width", range(1, 36))
def test_every_width_of_a_channels_last_map(backend, width):
    call = depthwise((1, 19, 3, width), [(3, 2 * (width % 5) + 1)])
    assert_matches_reference(call.map(lambda _, tensor: LAYOUTS["channel_slice"](tensor)))


@pytest.fixture(params=ISAS)
def on_cpu_kernels(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", ISAS[request.param])
    with uavkernels.backend("cpu"):
        yield


def in_layout(call, layout):
    return call.map(lambda name, tensor: LAYOUTS[layout](tensor) if name == "x" else tensor)


@pytest.mark.parametrize("channels", [1, 2, 3, 5, 6, 12, 15])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_few_channels_run_along_the_rows(on_cpu_kernels, channels, layout):
    call = depthwise((2, channels, 23, 30 + channels), [(5, 3), (3, 5)], [1, 2])
    assert_matches_reference(in_layout(call, layout), layout)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_nan_stays_in_its_channel_and_row_end(on_cpu_kernels, layout):
    call, grad = depthwise((1, 3, 12, 37), [(3, 3)]), LAYOUTS[layout](torch.randn(1, 3, 12, 37))
    call.tensors["x"][0, 1, 5, -1] = grad[0, 1, 5, -1] = torch.nan
    found = in_layout(call, layout).results(grad)
    for name in ("output", "x"):
        assert found[name].isnan().sum((0, 2, 3)).tolist() == [0, 6, 0]
    assert found["weights[0]"][::2].isfinite().all()


@pytest.mark.parametrize("kernel", [(3, 3), (7, 1), (1, 11), (1, 21), (21, 1)])
@pytest.mark.parametrize(("size", "dilation"), [((25, 8), 1), ((8, 31), 2), ((11, 5), 3)])
def test_small_kernels_and_strips_on_a_channels_last_map(on_cpu_kernels, kernel, size, dilation):
    call = depthwise((2, 19, *size), [kernel], [dilation])
    assert_matches_reference(in_layout(call, "channels_last"), "channels_last")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("channels", "kernel"), [(3, (9, 3)), (19, (21, 1)), (19, (7, 7))])
def test_the_result_does_not_depend_on_the_threads(on_cpu_kernels, layout, channels, kernel):
    call, before = (
        in_layout(depthwise((1, channels, 37, 35), [kernel]), layout),
        torch.get_num_threads(),
    )
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        results.append(call())
    torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("wild", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [13, 31])
def test_a_large_kernel_on_the_cpu_spreads_a_nan_no_further(side, wild):
    call, grad = (
        depthwise((1, 2, 50, 200), [(side, side)], identity=False),
        torch.randn(1, 2, 50, 200),
    )
    call.tensors["x"][0, 0, 20, 180] = grad[0, 1, 25, 40] = wild
    found = call.results(grad)
    with uavkernels.backend("reference"):
        expected = call.results(grad)
    for name in ("output", "x"):
        assert (~found[name].isfinite()).sum() == side * side
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(("side", "dtype"), [(21, torch.float32), (11, torch.float16)])
@pytest.mark.quick(on="triton", side=[])  # The next test stands in for these slow cases.
def test_direct_sums_depend_on_their_own_window_alone(backend, side, dtype):
    """These sizes would otherwise take the FFT or the banded products. Whole numbers are exact."""
    call = depthwise((1, 2, 11, 36), [(side, side)], None, [False], False, direct_sums=True)
    call = call.map(lambda _, tensor: tensor.round().to(dtype))
    call.tensors["x"][..., 6:] = 0
    call.tensors["x"][0, 1, 0, 0] = torch.nan
    grad = torch.zeros(1, 2, 11, 36)
    grad[0, 0, :, :3] = 1
    found = call.results(grad)
    with uavkernels.backend("reference"):
        expected = call.results(grad)
    for results in (found, expected):
        results["weights[0]"] = results["weights[0]"][0]  # The channel that has no NaN.
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("direct_sums", "kernels"), [(False, "triton_banded"), (True, "triton")])
def test_direct_sums_keep_triton_off_its_banded_products(direct_sums, kernels, monkeypatch):
    load = Mock()
    monkeypatch.setattr(gpu, "load", load)
    x = torch.ones(1, 2, 4, 4)
    inputs = x, [1], False, direct_sums, [torch.ones(2, 1, 31, 31)]
    gpu.forward("triton", *inputs)
    gpu.backward("triton", x, *inputs, True, True)
    assert {call.args for call in load.call_args_list} == {("depthwise", kernels)}
    assert ("banded" in gpu.route("triton", *inputs)) != direct_sums


@pytest.mark.parametrize("wanted", ["x", "weights[0]"])
def test_a_large_kernel_gives_one_gradient_alone(wanted):
    call, grad = depthwise((1, 3, 30, 30), [(21, 21)]), torch.randn(1, 3, 30, 30)
    tracked = call.map(lambda name, tensor: tensor.clone().requires_grad_(name == wanted))
    tracked().backward(grad)
    assert torch.equal(tracked.tensors[wanted].grad, call.results(grad)[wanted])


@pytest.mark.parametrize("dilation", [2, 1025, 2**31 - 1])
@pytest.mark.quick(on="triton", dilation=[2**31 - 1])
def test_dilations_up_to_the_limit(backend, dilation):
    call, grad = depthwise((1, 8, 3, 5), [(3, 7)], [dilation]), torch.randn(1, 8, 3, 5)
    torch.manual_seed(0)
    # Every dilation that leaves the map gives the same, and torch's own takes no huge one.
    with uavkernels.backend("reference"):
        expected = depthwise((1, 8, 3, 5), [(3, 7)], [min(dilation, 5)]).results(grad)
    torch.testing.assert_close(call.results(grad), expected)


@pytest.mark.large
@pytest.mark.parametrize("height", [13, 16])
@pytest.mark.parametrize("kernel", [(25, 13), (31, 13)])
def test_one_channel_under_a_tall_kernel(backend, height, kernel):
    assert_matches_reference(depthwise((1, 1, height, 17), [kernel]))


@pytest.mark.large
def test_a_map_of_several_bands(backend):
    assert_matches_reference(depthwise((1, 3, 150, 330), [(9, 3), (3, 3)], [1, 7]))


def test_worked_case(backend):
    x = torch.tensor([[[[1.0, 2, 3]]]])
    weight = torch.tensor([[[[1.0, 10, 100]]]])
    out = ops.multi_kernel_depthwise_conv2d(
        x, [weight, weight], [torch.tensor([0.5]), None], dilations=[1, 2], identity=True
    )
    assert out.flatten().tolist() == [210 + 310 + 1.5, 321 + 20 + 2.5, 32 + 31 + 3.5]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_nan_spreads_no_further_than_the_kernels_reach(backend, layout):
    call = depthwise((1, 2, 9, 9), [(1, 5), (5, 1)])
    call.tensors["x"][0, 0, 4, 4] = torch.nan
    assert call.map(lambda _, tensor: LAYOUTS[layout](tensor))().isnan().sum() == 9


def test_the_identity_alone_is_a_copy(backend):
    x = torch.randn(1, 2, 3, 3)
    out = ops.multi_kernel_depthwise_conv2d(x, [], identity=True)
    assert torch.equal(out, x)
    assert out.data_ptr() != x.data_ptr()


def test_autocast_sets_the_result_type(backend):
    with torch.autocast("cpu", torch.bfloat16):
        assert depthwise((1, 2, 3, 3), [(3, 3)])().dtype == torch.bfloat16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_result_keeps_the_layout(layout):
    call = depthwise().map(lambda name, t: t.to(memory_format=layout) if name == "x" else t)
    assert call().is_contiguous(memory_format=layout)


WEIGHT = torch.ones(2, 1, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": WEIGHT}, "weights must be a list"),
        ({"weights": []}, "weights is empty"),
        ({"weights": [WEIGHT, torch.ones(2, 1, 3, 4)]}, r"weights\[1\] must have odd sides"),
        ({"weights": [torch.ones(2, 2, 3, 3)]}, r"weights\[0\] must have shape"),
        ({"biases": []}, "biases must have 1 entries"),
        ({"dilations": 2}, "dilations must be a list"),
        ({"dilations": [1, 2]}, "dilations must have 1 entries"),
        ({"dilations": [0]}, r"dilations\[0\] must be at least 1"),
        ({"dilations": [2**63]}, r"dilations\[0\] must be at least 1 and below"),
        ({"dilations": [1.5]}, r"dilations\[0\] must be an int"),
        ({"identity": "no"}, "identity must be a bool"),
        ({"direct_sums": 1}, "direct_sums must be a bool"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.multi_kernel_depthwise_conv2d(
            torch.ones(1, 2, 4, 4), **{"weights": [WEIGHT], **arguments}
        )


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    torch.use_deterministic_algorithms(False)
    row = torch.randn(1, 1, 1, 2**13)
    x = row.expand(1, 16, 2**14 + 1, -1)
    out = ops.multi_kernel_depthwise_conv2d(x, [torch.full((16, 1, 1, 1), 2.0)], identity=True)
    assert out.numel() > 2**31
    assert torch.equal(out[0, -1, -1], 3 * row.flatten())
    assert torch.equal(out[0, 0, 0], 3 * row.flatten())
