"""A GPU back end runs only once it has passed its self-check."""

import threading
import warnings
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import uavkernels
from uavkernels.cli import app, info
from uavkernels.errors import BackendError, FallbackWarning
from uavkernels.ops import grid_sample, sampling
from uavkernels.ops.gpu import availability, choice, script, self_check, trial
from uavkernels.ops.registration import OPERATIONS

from ..ops import harness
from .stand_ins import DEVICE, HAS_GPU, emulate_cuda, hurry_the_interpreter

triton = pytest.importorskip("triton")
from uavkernels.ops.gpu import triton_launch  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    for name in availability.GPU_BACKENDS:
        if reason := availability.why_absent(name, DEVICE):
            pytest.skip(reason)
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_scripts", {})
    monkeypatch.setattr(choice, "_warned", set())
    if not HAS_GPU:
        emulate_cuda(monkeypatch)
        hurry_the_interpreter(monkeypatch)


@pytest.fixture
def ran(monkeypatch):
    """For each direction, the back end of each sampling that is not a self-check's."""
    backends = {"forward": [], "backward": []}

    def noted(direction, function, backend, *arguments):
        if trial.current.trial is None:
            script.submit(backends[direction].append, [backend])
        return function(backend, *arguments)

    for name in backends:
        monkeypatch.setattr(sampling, name, partial(noted, name, getattr(sampling, name)))
    return backends


FIRST, SECOND = grid_sample.gpu.BACKENDS


def spoil(monkeypatch, direction, backends, change=lambda tensor: tensor * 1.01):
    function = getattr(sampling, direction)

    def spoiled(backend, *arguments):
        result = function(backend, *arguments)
        if backend not in backends:
            return result
        return change(result) if direction == "forward" else (*result[:2], change(result[2]))

    monkeypatch.setattr(sampling, direction, spoiled)


def run_and_compare(call=None, wrap=lambda function: function):
    """Runs a call twice, and returns the warnings."""
    call = (call or harness.grid_sample((1, 8, 3, 4))).map(lambda _, tensor: tensor.to(DEVICE))
    with uavkernels.backend("reference"):
        grad = torch.randn_like(call())
        expected = call.results(grad)
    call = harness.Call(wrap(call.function), call.tensors)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close(call.results(grad), expected, rtol=1e-4, atol=1e-4)
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


def test_kernels_are_checked_once_for_each_type(monkeypatch, ran):
    checked, check = [], self_check.check
    monkeypatch.setattr(self_check, "check", lambda *a: checked.append(a[0]) or check(*a))
    assert run_and_compare() + run_and_compare(harness.grid_sample((2, 8, 2, 3))) == []
    assert ran == {"forward": [FIRST] * 4, "backward": [FIRST] * 4}
    harness.grid_sample((1, 8, 3, 4)).map(lambda _, tensor: tensor.to(DEVICE).half())()
    found = [(subject.types[0], subject.with_backward) for subject in checked]
    assert found == [(torch.float32, False), (torch.float32, True), (torch.float16, False)]


def test_only_a_slow_check_says_what_it_is_compiling(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "QUIET_SECONDS", 600)
    harness.grid_sample((1, 8, 3, 4)).map(lambda _, tensor: tensor.to(DEVICE))()
    assert capsys.readouterr().err == ""

    timers, start = [], threading.Timer.start
    monkeypatch.setattr(threading.Timer, "start", lambda t: timers.append(t) or start(t))
    monkeypatch.setattr(self_check, "QUIET_SECONDS", 0)
    monkeypatch.setattr(self_check, "run_on_new_thread", lambda _: timers[-1].join())
    run_and_compare()
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling and checking the backward pass of deformable_grid_sample (atomic" in line


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("change", [lambda t: t * 1.01, lambda t: t * torch.nan])
def test_a_mismatch_warns_once_and_takes_the_next_back_end(monkeypatch, ran, direction, change):
    spoil(monkeypatch, direction, [FIRST], change)
    (warning,) = run_and_compare()
    assert f"passes over its {FIRST} back end" in warning
    assert (
        "deformable_grid_sample (atomic, 4 channels from 1 points, torch.float32) failed" in warning
    )
    # A forward pass that is right is kept, whatever is wrong with the backward.
    forward = SECOND if direction == "forward" else FIRST
    assert ran == {"forward": [forward] * 2, "backward": [SECOND] * 2}
    with uavkernels.backend(FIRST), pytest.raises(BackendError, match="failed its self-check"):
        run_and_compare()


@pytest.mark.parametrize("example", harness.NATIVE_EXAMPLES)
def test_with_no_working_kernels_the_formula_runs_after_one_warning_each(monkeypatch, example):
    def fail(*_):
        raise RuntimeError("Traceback and source code\nFailed to find C compiler.")

    monkeypatch.setattr(triton_launch, "start", fail)
    monkeypatch.setattr(availability, "cuda_kernels", fail)
    messages = run_and_compare(example()) + run_and_compare(harness.grid_sample())
    assert len(messages) == 2
    assert all(message.endswith(": Failed to find C compiler.") for message in messages)


def test_with_no_back_end_installed_one_warning_says_how_to_mend_it(monkeypatch):
    monkeypatch.setattr(choice, "why_absent", lambda name, _: f"install {name}")
    (warning,) = run_and_compare() + run_and_compare(harness.attention())
    assert "install triton, and install cuda" in warning


def test_a_gpu_with_only_the_cuda_back_end_needs_no_warning(monkeypatch, ran):
    monkeypatch.setattr(choice, "why_absent", lambda name, _: None if name == "cuda" else "too old")
    assert run_and_compare() + run_and_compare(harness.attention()) == []
    assert ran["forward"] == ran["backward"] == ["cuda"] * 2
    with uavkernels.backend("triton"), pytest.raises(BackendError, match="too old"):
        run_and_compare()


def limit_shared_memory(monkeypatch, fits):
    start, started = triton_launch.start, []

    def limited(function, programs, arguments, constants):
        if not fits(constants):
            raise triton.OutOfResources(100_000, 65_536, "shared memory")
        started.append(constants)
        start(function, programs, arguments, constants)

    monkeypatch.setattr(triton_launch, "start", limited)
    return started


def test_a_tile_that_does_not_fit_gives_way_to_another(monkeypatch):
    call = harness.pointwise_attention()
    started = limit_shared_memory(monkeypatch, lambda _: True)
    run_and_compare(call)
    usual = started[-1]["PIXELS"]
    choice._scripts.clear()
    started = limit_shared_memory(monkeypatch, lambda constants: constants["PIXELS"] != usual)
    assert run_and_compare(call) == []
    assert started


def test_a_call_that_no_tile_fits_takes_the_next_back_end(monkeypatch):
    limit_shared_memory(monkeypatch, lambda constants: constants["WIDTH"] == 16)
    (warning,) = run_and_compare(harness.attention(width=40))
    assert "100000 of shared memory, and this GPU has 65536" in warning
    with uavkernels.backend("triton"):
        assert run_and_compare(harness.attention(1, 5, heads=1, width=9)) == []


@pytest.mark.needs_gpu
def test_a_call_that_will_be_tuned_has_every_tile_checked(monkeypatch):
    def on_the_second_tile(out):
        return out + (getattr(trial.current.trial, "configuration", 0) == 1)

    spoil(monkeypatch, "forward", ["triton"], on_the_second_tile)
    with uavkernels.backend("triton"):
        assert run_and_compare() == []
        monkeypatch.setattr(choice, "LEAST_TUNED_ELEMENTS", 1)
        choice._scripts.clear()
        with pytest.raises(BackendError, match="on tile 2"):
            run_and_compare()


def test_the_formula_inside_an_op_works_under_hooks_and_modes(monkeypatch):
    spoil(monkeypatch, "forward", [FIRST, SECOND])
    with torch.autograd.graph.save_on_cpu(), FlopCounterMode(display=False):
        assert len(run_and_compare()) == 2


def test_the_kernels_backward_can_follow_the_formulas_forward(monkeypatch):
    """As when a forward was captured before its kernels had been checked."""
    run_and_compare(harness.attention(heads=1, queries=5))
    monkeypatch.setattr(choice, "is_capturing", lambda _: True)
    for subject in [subject for subject in choice._faults if not subject.with_backward]:
        del choice._faults[subject]
    (warning,) = run_and_compare(harness.attention(heads=2, queries=5))
    assert "must run once before" in warning


def test_running_out_of_memory_in_a_check_condemns_no_kernel(monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        patch.setattr(sampling, "forward", exhaust)
        run_and_compare()
    assert run_and_compare() == []


def test_a_check_leaves_no_trace_and_ignores_the_callers_modes():
    call = harness.grid_sample((1, 8, 3, 4)).map(lambda _, tensor: tensor.to(DEVICE))

    def states():
        return torch.get_rng_state(), torch.cuda.get_rng_state_all() if HAS_GPU else []

    before = states()
    hooks = torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail)
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16), hooks:
        call()
    torch.testing.assert_close(states(), before)
    assert list(choice._faults.values()) == [None]


def test_a_first_use_in_a_checkpoints_backward_does_not_hang():
    def checkpointed(function):
        def forget_checks(**tensors):
            choice._faults.clear()
            choice._scripts.clear()
            return function(**tensors)

        return lambda **tensors: torch.utils.checkpoint.checkpoint(
            forget_checks, use_reentrant=False, **tensors
        )

    assert run_and_compare(wrap=checkpointed) == []


@pytest.mark.parametrize("broken", [(), (FIRST,), (FIRST, SECOND)])
def test_compiled_code_is_checked_when_it_runs_and_not_when_traced(monkeypatch, ran, broken):
    spoil(monkeypatch, "backward", broken)

    def after_tracing(graph, inputs):
        assert not choice._faults
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    messages = run_and_compare(
        wrap=lambda function: torch.compile(function, backend=after_tracing, fullgraph=True)
    )
    assert len(messages) == len(broken)
    assert set(ran["backward"]) == set([FIRST, SECOND][len(broken) :][:1])


def test_info_check_finds_a_fault_in_any_one_tile(monkeypatch):
    (operation,) = (each for each in OPERATIONS if each.gpu is grid_sample.gpu)
    monkeypatch.setattr("uavkernels.ops.registration.OPERATIONS", [operation])
    monkeypatch.setattr("uavkernels.ops.gpu.survey.DTYPES", [torch.float32])
    monkeypatch.setattr(info, "_gpus", lambda: [DEVICE])
    monkeypatch.setattr(info, "_describe", lambda _: None)
    done = CliRunner().invoke(app, ["info", "--check"])
    assert (done.exit_code, done.output.count("passed")) == (0, 8)

    spoil(
        monkeypatch, "forward", ["triton"], lambda t: t + (trial.current.trial.configuration == 1)
    )
    done = CliRunner().invoke(app, ["info", "--check"])
    assert done.exit_code == 1
    assert done.output.count("FAILED: on tile 2, the output is off") == 4
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("backend", availability.GPU_BACKENDS)
def test_too_many_pixels_are_refused(backend):
    x = torch.zeros(1, 2, 1, 1, device=DEVICE).expand(2**11, 2, 2**10, 2**10)
    with uavkernels.backend(backend), pytest.raises(ValueError, match="split the batch"):
        uavkernels.ops.deformable_grid_sample(x, x)
