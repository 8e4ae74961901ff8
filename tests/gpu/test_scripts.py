"""A GPU call is worked out once for each kind of input, and only what it runs is checked."""

import contextlib
import gc
import weakref
from collections import defaultdict

import pytest
import torch

import uavkernels
from uavkernels.ops import sampling
from uavkernels.ops.gpu import choice, self_check, trial
from uavkernels.ops.gpu.script import Script, submit

from ..ops import harness
from .stand_ins import DEVICE, HAS_GPU, emulate_cuda

pytest.importorskip("triton")
from uavkernels.ops.gpu import triton_launch

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _nothing_has_run_yet(monkeypatch):
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_scripts", {})


def every_kind_of_step(first, others, factor):
    """Views, lists, named tensors, several results, changes in place, and a launch."""
    values, order = torch.cat([first.T, *others], dim=1).flatten()[1:].sort(stable=True)
    out = first.new_empty(values.shape).zero_()
    submit(lambda target, source: target.view(-1).add_(source), [out.view(1, -1), values])
    halves = [out.new_empty(2), out.new_empty(len(out) - 2)]
    torch.split_with_sizes_copy(out.mul_(factor), [2, len(out) - 2], out=halves)
    return halves[0], halves[1].float().contiguous()[1:], order


def test_a_script_gives_what_its_function_gives_on_other_tensors():
    same = torch.rand(3, 3)
    script = Script(every_kind_of_step, (same, [same, same], 2))
    for _ in range(2):
        tensors = list(torch.rand(3, 3, 3))
        expected = every_kind_of_step(tensors[0], tensors[1:], 2)
        torch.testing.assert_close(script.run(tensors), expected, rtol=0, atol=0)


def test_a_script_keeps_no_tensor_for_longer_than_it_needs_it():
    made = []

    def function(x):
        submit(lambda temporary: made.append(weakref.ref(temporary)), [x + 1])
        submit(lambda: made.append(made[0]()), [])
        return x * 2

    x = torch.ones(2)
    script, storage = Script(function, [x]), weakref.ref(x.untyped_storage())
    script.run([x])
    del x
    gc.collect()
    assert (made[1], storage()) == (None, None)


@pytest.mark.parametrize("example", [harness.depthwise, harness.grid_sample])
def test_calls_of_one_shape_that_differ_in_layout_or_mode_each_get_their_script(
    example, monkeypatch
):
    if not HAS_GPU:
        emulate_cuda(monkeypatch)

    def shifted(tensor):  # Only its address differs from a channels-last tensor's.
        tensor = harness.LAYOUTS["channels_last"](tensor)
        memory = tensor.new_empty(tensor.numel() + 1)
        return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)

    layouts = [harness.LAYOUTS[name] for name in ("channels_last", "contiguous", "channel_slice")]
    for layout in [*layouts, shifted] * 2:
        call = example((1, 16, 3, 4)).map(lambda _, t, layout=layout: layout(t.to(DEVICE)))
        with uavkernels.backend("reference"):
            grad = torch.randn(call().shape, device=DEVICE)
            expected = call.results(grad)
        with uavkernels.backend("cuda"):
            torch.testing.assert_close(call.results(grad), expected, rtol=1e-3, atol=1e-3)
    assert len(choice._scripts) == 2 * 4


@pytest.fixture
def compiled(monkeypatch):
    """Stubs the launches, and gives the kernels that Triton would compile, by who runs them."""
    kernels, check = defaultdict(set), self_check.check

    def start(function, programs, arguments, constants):
        types = tuple(getattr(argument, "dtype", type(argument)) for argument in arguments)
        runner = "calls" if trial.current.trial is None else "checks"
        kernels[runner].add((function, types, *constants.items()))

    def check_whatever_comes_out(*arguments):
        with contextlib.suppress(self_check.MismatchError):
            check(*arguments)

    monkeypatch.setattr(triton_launch, "start", start)
    monkeypatch.setattr(self_check, "check", check_whatever_comes_out)
    monkeypatch.setattr(choice, "LEAST_TUNED_ELEMENTS", torch.inf)
    with uavkernels.backend("triton"):
        yield kernels


def test_a_second_call_works_nothing_out_again(compiled, monkeypatch):
    call = harness.grid_sample().map(lambda _, tensor: tensor.to(DEVICE))
    grad = torch.ones_like(call())
    call.results(grad)
    for name in ("route", "forward", "backward"):
        monkeypatch.setattr(sampling, name, pytest.fail)
    compiled.clear()
    call.results(grad)
    assert len(compiled["calls"]) == 2


def test_the_scripts_of_ever_new_shapes_do_not_pile_up(compiled, monkeypatch):
    monkeypatch.setattr(choice, "MOST_SCRIPTS", 3)
    for queries in range(3, 8):
        harness.attention(queries=queries).map(lambda _, tensor: tensor.to(DEVICE))()
        assert 1 <= len(choice._scripts) <= 3


def variants():
    """Calls that differ in one thing for which Triton compiles a kernel anew."""
    shape = (2, 16, 8, 8)
    for present in (False, True):
        yield harness.grid_sample(shape, added=present)
        yield harness.grid_sample(shape, gated=present)
        yield harness.fft_attention(shape, (16, 1, 1), with_value=present)
        yield harness.depthwise(shape, [(21, 21)], identity=present)
    yield harness.grid_sample(shape).map(lambda name, t: t if name == "gate" else t.half())
    yield harness.grid_sample(shape).map(lambda _, tensor: tensor.half())
    yield harness.depthwise((2, 16, 8, 9), [(21, 21)])
    yield harness.depthwise(shape)
    yield harness.fft_attention(shape)
    yield harness.attention(width=8, value_width=8)
    yield harness.deformable_attention(width=8)


def test_every_kernel_that_runs_was_checked_first(compiled):
    for layout in ("channels_last", "contiguous", "channel_slice"):
        for call in variants():
            call = call.map(lambda _, t, name=layout: harness.LAYOUTS[name](t.to(DEVICE)))
            call.results(torch.ones(call().shape, device=DEVICE))
            assert compiled["calls"] <= compiled["checks"]
    assert len(compiled["calls"]) > 20


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
@torch.no_grad()
def test_a_cold_prediction_compiles_only_the_kernels_that_it_runs(compiled, name):
    pytest.importorskip("pydantic")  # The other tests of kernels run without the models' libraries.
    from uavkernels.models import create_model

    create_model(name).fuse().to(DEVICE)(torch.rand(1, 3, 64, 64, device=DEVICE))
    assert compiled["calls"]
    assert compiled["checks"] == compiled["calls"]
