import pytest
import torch

from uavkernels import ops
from uavkernels.ops import extension

from .harness import LAYOUTS, assert_matches_reference, fft_attention, pointwise_attention


@pytest.mark.parametrize(
    "size",
    [
        (1, 1),
        pytest.param((80, 80), marks=pytest.mark.large),
        (17, 23),
        (2, 128),
        (49, 27),
        (80, 2),
        pytest.param((121, 26), marks=pytest.mark.large),
        (1, 257),
        (169, 1),
        (34, 95),
        (6, 96),
        (12, 10),
        (8, 60),
    ],
)
@pytest.mark.quick(on="triton", size=[(1, 1), (17, 23), (2, 128), (1, 257)])
def test_every_radix_and_large_primes(backend, size):
    assert_matches_reference(fft_attention((1, 3, *size)))


@pytest.mark.large
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced", "expanded_channels"])
@pytest.mark.parametrize("with_value", [False, True])
@pytest.mark.parametrize("channels", [2, 13])
@pytest.mark.quick(channels=[2], with_value=[True])
@pytest.mark.quick(layout=["contiguous"])
def test_few_and_many_channels_of_a_larger_map(backend, layout, with_value, channels):
    """On a CPU, a few channels are transformed one at a time."""
    call = fft_attention((2, channels, 30, 47), with_value=with_value)
    assert_matches_reference(call.map(lambda _, tensor: LAYOUTS[layout](tensor)), layout)


@pytest.mark.parametrize("weight_shape", [(), (6,), (5, 6), (3, 1, 1), (2, 1, 5, 1), (2, 3, 1, 1)])
@pytest.mark.parametrize("with_value", [False, True])
def test_the_weight_broadcasts(backend, weight_shape, with_value):
    assert_matches_reference(fft_attention((2, 3, 5, 6), weight_shape, with_value))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_odd_sides_in_half_precision(backend, dtype):
    assert_matches_reference(fft_attention((1, 3, 17, 23)).map(lambda _, tensor: tensor.to(dtype)))


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_values_whose_squares_leave_float32(backend, size):
    call = fft_attention((1, 3, 6, 10))
    call.tensors["x"].zero_()
    expected = call()
    call.tensors["value"] *= size
    torch.testing.assert_close(call() / size, expected)


def test_a_constant_map_whose_sum_overflows_float16(backend):
    x = torch.full((1, 2, 160, 160), 4.0, dtype=torch.float16)
    out = ops.fft_channel_attention(x, torch.ones_like(x), x.new_ones(2), x.new_ones(2))
    assert torch.equal(out, 2 * x)


def test_a_mask_that_passes_one_frequency_gives_its_amplitude(backend):
    x = 6 * torch.cos(torch.arange(10) * 2 * torch.pi * 3 / 10).expand(1, 1, 4, 10)
    mask = torch.zeros(4, 10)
    mask[0, 3] = 1
    out = ops.fft_channel_attention(x, mask, torch.tensor([2.0]), torch.tensor([0.5]))
    torch.testing.assert_close(out, 2 * 3 + 0.5 * x)


@pytest.mark.parametrize("example", [fft_attention, pointwise_attention])
def test_a_zero_modulus_has_finite_gradients(backend, example):
    call = example()
    call.tensors["weight"].zero_()
    assert_matches_reference(call)


def test_one_weight_for_each_channel_runs_no_fft(monkeypatch):
    kernels, used = extension.kernels, []

    class Spy:
        def __getattr__(self, name):
            used.append(name)
            return getattr(kernels, name)

    monkeypatch.setattr(extension, "kernels", Spy())
    pointwise_attention().results(torch.ones(2, 19, 6, 10))
    assert used == ["pointwise_attention_forward", "pointwise_attention_backward"]


def test_a_vector_of_channel_weights_gets_a_hint():
    with pytest.raises(ValueError, match=r"weight \(3,\) does not broadcast.*\(C, 1, 1\)"):
        fft_attention((1, 3, 4, 5), (3,))()
