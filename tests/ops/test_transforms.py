"""The ops under `torch.vmap` and `FlopCounterMode`."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import uavkernels
from uavkernels import ops

from .harness import EXAMPLES, NATIVE_EXAMPLES, Call, attention, depthwise, sliced_attention


def convolution():
    tensors = {"x": torch.randn(2, 3, 12, 13), "weight": torch.randn(16, 3, 3, 3)}
    return Call(ops.fused_conv2d, tensors)


def mapped_and_looped(call, names):
    """The call over the last axis of the named tensors, by vmap and by a loop."""

    def on_item(item, others):
        return call.function(**item, **others)

    def split(tensors):
        items = {name: tensors.pop(name) for name in names}
        return items, tensors

    def mapped(**tensors):
        return torch.vmap(on_item, in_dims=(-1, None))(*split(tensors))

    def looped(**tensors):
        items, others = split(tensors)
        return torch.stack(
            [on_item({name: t[..., i] for name, t in items.items()}, others) for i in range(2)]
        )

    call = call.map(lambda name, t: torch.stack([t, t.flip(0)], -1) if name in names else t)
    return Call(mapped, call.tensors), Call(looped, call.tensors)


@pytest.mark.filterwarnings("error")  # Torch warns of an op that has no rule.
@pytest.mark.parametrize("example", [*EXAMPLES, convolution])
@pytest.mark.parametrize("which", [slice(1), slice(-1, None), slice(None)], ids=str)
def test_vmap_equals_a_loop(example, which):
    call = example()
    mapped, looped = mapped_and_looped(call, list(call.tensors)[which])
    torch.testing.assert_close(mapped(), looped(), atol=1e-4, rtol=1e-4)
    grad = torch.randn(looped().shape)
    torch.testing.assert_close(mapped.results(grad), looped.results(grad), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("example", NATIVE_EXAMPLES)
@pytest.mark.parametrize("sizes", [(0,), (2, 1)], ids=str)
def test_vmap_nests_and_takes_no_items(example, sizes):
    call = example()
    name, main = next(iter(call.tensors.items()))

    def function(item):
        return call.function(**call.tensors | {name: item})

    for _ in sizes:
        function = torch.vmap(function)
    expected = call()
    found = function(main.expand(*sizes, *main.shape))
    torch.testing.assert_close(found, expected.expand(*sizes, *expected.shape))


@pytest.mark.parametrize("example", NATIVE_EXAMPLES)
def test_vmap_maps_a_backward_pass(example):
    call = example().map(lambda _, tensor: tensor.requires_grad_())
    out = call()

    def backward(grad):
        return torch.autograd.grad(out, list(call.tensors.values()), grad, retain_graph=True)

    grads = torch.randn(2, *out.shape)
    found = [gradient[1] for gradient in torch.vmap(backward)(grads)]
    torch.testing.assert_close(found, list(backward(grads[1])), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("example", NATIVE_EXAMPLES)
def test_torch_funcs_gradients_say_to_use_the_reference(example):
    call = example()
    name, main = next(iter(call.tensors.items()))
    gradient = torch.func.grad(lambda item: call.function(**call.tensors | {name: item}).sum())
    with pytest.raises(RuntimeError, match=r'backend\("reference"\)'):
        torch.vmap(gradient)(main[None])
    with uavkernels.backend("reference"):
        found = torch.vmap(gradient)(main[None])
    expected = call.results(torch.ones(call().shape))[name]
    torch.testing.assert_close(found[0], expected, atol=1e-3, rtol=1e-3)


def flops(call, tracked=()):
    with FlopCounterMode(display=False) as counter:
        out = call.map(lambda name, t: t.detach().requires_grad_(name in tracked))()
        if tracked:
            out.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("example", NATIVE_EXAMPLES)
def test_a_backward_pass_counts_twice_its_forward_pass(example):
    call = example()
    assert flops(call, tracked=call.tensors) == 3 * flops(call) > 0


@pytest.mark.parametrize("example", [attention, sliced_attention, convolution])
def test_counts_agree_with_torchs_for_the_formula(example):
    call = example()
    found = flops(call), flops(call, tracked=call.tensors)
    with uavkernels.backend("reference"):
        assert found == (flops(call), flops(call, tracked=call.tensors))


def test_a_depthwise_gradient_that_nobody_needs_is_not_counted():
    call, forward = depthwise((1, 4, 5, 6), [(3, 3)], identity=False), 2 * 9 * 4 * 5 * 6
    assert [flops(call, names) for names in ([], ["x"], ["weights[0]"])] == [
        forward,
        2 * forward,
        2 * forward,
    ]
