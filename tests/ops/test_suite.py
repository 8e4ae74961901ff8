"""What every op must do on every back end."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import uavkernels

from .harness import (
    EXAMPLES,
    LAYOUTS,
    NATIVE_EXAMPLES,
    Recorder,
    assert_matches_reference,
    attention,
    deformable_attention,
    depthwise,
    grid_sample,
    random_calls,
    sliced_attention,
    with_batch,
)

each_op = pytest.mark.parametrize("example", EXAMPLES)
each_kernel = pytest.mark.parametrize("example", NATIVE_EXAMPLES)
# The sliced attention repeats the attention's kernels.
KERNELS = [example for example in NATIVE_EXAMPLES if example is not sliced_attention]
SAMPLERS = [grid_sample, deformable_attention]
HALVES = [torch.float16, torch.bfloat16]
POSITIONS = {"offsets", "locations"}


@uavkernels.backend("reference")
def random_grad(call):
    return torch.randn(call().shape)


@pytest.mark.parametrize("op", random_calls())
@pytest.mark.parametrize(
    ("draw", "count"),
    [(0, 3), (0, 10), *(pytest.param(i, 10, marks=pytest.mark.large) for i in (1, 2, 3))],
)
@pytest.mark.quick(on="triton", count=[3])
@pytest.mark.quick(on="cuda", draw=[0], count=[10])
@pytest.mark.quick(on="reference", draw=[0], count=[10])
def test_random_shapes_and_strides(backend, op, draw, count):
    @seed(draw)
    @settings(max_examples=count)
    @given(data=st.data())
    def check(data):
        build, arguments = data.draw(random_calls(small=draw == 0)[op])
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        layouts = st.sampled_from(list(LAYOUTS))
        call = build(*arguments).map(
            lambda name, tensor: LAYOUTS[data.draw(layouts, label=name)](tensor)
        )
        assert_matches_reference(call, data.draw(layouts, label="gradient"))

    check()


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick(on="triton", example=KERNELS, layout=["sliced", "channel_slice"])
@pytest.mark.quick(on="triton", example=SAMPLERS, layout=["expanded"])
def test_layouts(backend, example, layout):
    assert_matches_reference(example().map(lambda _, tensor: LAYOUTS[layout](tensor)), layout)


@each_op
@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.large] * (i > 2)) for i, name in enumerate(LAYOUTS)],
)
@pytest.mark.quick(on="triton", example=[depthwise, grid_sample], layout=["channel_slice"])
def test_layouts_in_half_precision(backend, example, layout):
    call = example().map(lambda name, t: LAYOUTS[layout](t if name in POSITIONS else t.half()))
    assert_matches_reference(call, layout)


@each_op
@pytest.mark.quick(on="triton", example=[depthwise, attention, *SAMPLERS])
def test_gradient_with_zero_strides(backend, example):
    call = example()
    assert_matches_reference(call, grad=torch.ones(()).expand(call().shape))


@each_op
@pytest.mark.parametrize(
    "batch", [0, 1, *(pytest.param(n, marks=pytest.mark.large) for n in (65, 154))]
)
def test_batch_sizes(backend, example, batch):
    assert_matches_reference(with_batch(example, batch))


@each_op
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_thread_counts(example, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches_reference(example())
        assert_matches_reference(example().map(lambda _, t: LAYOUTS["channels_last"](t)))
    finally:
        torch.set_num_threads(before)


@each_op
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.quick(on="triton", example=KERNELS, mixed=[True])
@pytest.mark.quick(on="triton", example=[attention], dtype=[torch.float16])
def test_half_precision(backend, example, dtype, mixed):
    call = example()
    main = next(iter(call.tensors))
    stays = (lambda name: name != main) if mixed else (lambda name: name in POSITIONS)
    call = call.map(lambda name, tensor: tensor if stays(name) else tensor.to(dtype))
    assert call().dtype == dtype
    assert_matches_reference(call)


@each_op
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.quick(on="triton", example=SAMPLERS)
def test_autocast_keeps_positions_and_sums_in_float32(backend, example, dtype):
    call = example()
    main = next(iter(call.tensors))
    call = call.map(lambda name, tensor: tensor.to(dtype) if name == main else tensor)
    grad = random_grad(call).to(dtype)
    expected = call.results(grad)
    tracked = call.map(lambda _, tensor: tensor.clone().requires_grad_())
    with torch.autocast("cpu", dtype):
        out = tracked()
    out.backward(grad)
    found = {"output": out, **{name: tensor.grad for name, tensor in tracked.tensors.items()}}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_op
@pytest.mark.quick(on="triton", example=SAMPLERS)
def test_gradients_are_bit_equal_from_run_to_run(backend, example):
    call = example()
    grad = random_grad(call)
    first = call.results(grad)
    for _ in range(3):
        torch.testing.assert_close(call.results(grad), first, rtol=0, atol=0)


# Like torch's own attention, ours keeps its result for the backward.
@pytest.mark.parametrize("example", [each for each in EXAMPLES if each is not attention])
def test_the_result_can_be_changed_in_place(backend, example):
    call = with_batch(example, 1).map(lambda _, tensor: LAYOUTS["channels_last"](tensor))
    assert_matches_reference(
        type(call)(lambda **named: call.function(**named).neg_(), call.tensors)
    )


@each_op
def test_one_input_at_a_time_can_need_a_gradient(example):
    call = example()
    grad = random_grad(call)
    everything = call.results(grad)
    for wanted in call.tensors:
        tracked = call.map(lambda name, t, wanted=wanted: t.clone().requires_grad_(name == wanted))
        tracked().backward(grad)
        assert torch.equal(tracked.tensors[wanted].grad, everything[wanted])


@each_op
def test_gradients_share_no_memory(example):
    call = example().map(lambda _, tensor: tensor.requires_grad_())
    call().square().sum().backward()
    addresses = {tensor.grad.untyped_storage().data_ptr() for tensor in call.tensors.values()}
    assert len(addresses) == len(call.tensors)


@each_kernel
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.quick(layout=["channels_last"], dtype=[torch.float32])
@pytest.mark.quick(layout=["sliced"], dtype=[torch.bfloat16])
def test_opcheck(example, layout, dtype):
    call = example().map(lambda _, tensor: LAYOUTS[layout](tensor.to(dtype)))
    grad = random_grad(call)
    with Recorder() as recorder:
        call.results(grad)
    (forward, inputs), (backward, backward_inputs) = recorder.calls

    def leaves(arguments, tracked):
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().requires_grad_(tracked), arguments
        )

    for op, arguments in (
        (forward, leaves(inputs, True)),
        (backward, leaves(backward_inputs, False)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def assert_compiles(calls, **options):
    torch._dynamo.reset()
    compiled = torch.compile(calls[0].function, fullgraph=True, **options)
    for call in calls:
        grad = random_grad(call)
        torch.testing.assert_close(
            type(call)(compiled, call.tensors).results(grad), call.results(grad)
        )


@each_op
@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.quick(name=["cpu"], example=[each for each in EXAMPLES if each not in KERNELS])
@pytest.mark.quick(name=["reference"], example=[grid_sample])
def test_compile_at_two_shapes(example, name):
    with uavkernels.backend(name):
        assert_compiles([example(), with_batch(example, 3)], backend="aot_eager")


@each_kernel
@pytest.mark.quick(example=KERNELS)
def test_compile_with_inductor(example):
    channels_last = with_batch(example, 3).map(lambda _, tensor: LAYOUTS["channels_last"](tensor))
    assert_compiles([example(), channels_last])


@each_kernel
def test_backward_runs_on_its_forwards_back_end(example):
    for forward, other, expected in (("cpu", "reference", 1), ("reference", "cpu", 0)):
        with uavkernels.backend(forward):
            out = example().map(lambda _, tensor: tensor.requires_grad_())()
        with uavkernels.backend(other), Recorder() as recorder:
            out.sum().backward()
        assert len(recorder.calls) == expected


@each_kernel
def test_derivatives_that_the_kernels_lack_are_refused(example):
    call = example().map(lambda _, tensor: tensor.requires_grad_())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call().sum(), list(call.tensors.values()), create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        call.map(lambda _, t: forward_ad.make_dual(t.detach(), torch.ones_like(t)))()


@each_op
@pytest.mark.quick(on="triton", example=KERNELS)
def test_offsets_beyond_32_bits(backend, example):
    """Only the touched pages of the huge storage ever become real memory."""
    call = example()
    name, main = next(iter(call.tensors.items()))
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**31 + 2 * main.numel())
    torch.use_deterministic_algorithms(True)
    spread = storage.as_strided(main.shape, (2**31 + 16, *main.stride()[1:])).copy_(main)
    assert_matches_reference(call.map(lambda key, tensor: spread if key == name else tensor))


BAD_TENSORS = {
    "not a tensor": (TypeError, lambda tensor: tensor.numpy()),
    "integer": (TypeError, lambda tensor: tensor.long()),
    "complex": (TypeError, lambda tensor: tensor.cfloat()),
    "sparse": (TypeError, lambda tensor: tensor.to_sparse()),
    "other precision": (TypeError, lambda tensor: tensor.double()),
    "other device": (ValueError, lambda tensor: tensor.to("meta")),
    "extra dimension": (ValueError, lambda tensor: tensor[None]),
    "other size": (ValueError, lambda tensor: torch.cat([tensor, tensor])),
}


@each_op
@pytest.mark.parametrize("fault", BAD_TENSORS)
def test_a_bad_tensor_is_named_and_reaches_no_kernel(example, fault):
    call, (kind, spoil) = example(), BAD_TENSORS[fault]
    main = next(iter(call.tensors))
    for bad in call.tensors:
        if bad == main and fault in ("other size", "extra dimension"):
            continue  # The main input sets the sizes, and may have any number of dimensions.
        if (bad, fault) == ("weight", "other size") and "bias" in call.tensors:
            continue  # A sliced weight may have any size, which its bias must then share.

        spoiled = call.map(lambda name, tensor, bad=bad: spoil(tensor) if name == bad else tensor)
        with Recorder() as recorder, pytest.raises(kind) as raised:
            spoiled()
        assert f"{bad} " in str(raised.value)
        assert not recorder.calls
