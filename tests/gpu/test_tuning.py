"""The tuner's logic, on a made-up clock."""

import contextlib
from functools import partial

import pytest
import torch

triton = pytest.importorskip("triton")
from uavkernels.ops.gpu import timing, triton_launch  # noqa: E402
from uavkernels.ops.gpu.trial import current  # noqa: E402

COSTS = {8: 3.0, 16: 1.0, 32: 2.0}
TILES = [{"SIDE": side} for side in (*COSTS, 64)]


@pytest.fixture
def launched(monkeypatch):
    """Each launch's side. A launch adds 1 to its tensor, and the largest tile does not fit."""
    sides = []

    def start(function, programs, arguments, constants):
        if constants["SIDE"] not in COSTS:
            raise triton.OutOfResources(2, 1, "shared memory")
        sides.append(constants["SIDE"])
        arguments[0].add_(1)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = sum(COSTS[side] for side in sides)

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(triton_launch, "start", start)
    monkeypatch.setattr(triton_launch, "_fastest", {})
    monkeypatch.setattr(current, "is_tuned", True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return sides


def launch(size=100):
    sums = torch.zeros(size)
    triton_launch.launch("kernel", TILES, lambda _: 1, sums, adds_to=sums)
    return sums


def test_the_fastest_tile_is_found_once_for_a_range_of_sizes_and_leaves_no_sums(launched):
    assert launch().eq(1).all()
    assert (set(launched), launched[-1]) == (set(COSTS), 16)
    launched.clear()
    launch(90)
    assert launched == [16]
    launch(1000)
    assert set(launched) == set(COSTS)


def test_an_untuned_call_or_a_capture_times_nothing(launched, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    launch()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(current, "is_tuned", False)
    launch()
    assert launched == [8, 8]


def test_the_faster_of_two_calls_is_found_once_and_never_in_deterministic_mode(
    launched, monkeypatch
):
    monkeypatch.setattr(timing, "_verdicts", {})
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    quick, slow, main = partial(launched.append, 16), partial(launched.append, 8), torch.ones(100)
    assert timing.is_faster(main, "first", quick, slow)
    assert not timing.is_faster(main, "second", slow, quick)
    launched.clear()
    assert timing.is_faster(main[:90], "first", slow, quick)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert timing.is_faster(main, "first", quick, slow)
    assert not timing.is_faster(main, "third", quick, slow)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not timing.is_faster(main, "first", quick, slow)
    assert not launched
