"""Callbacks and early stopping."""

import dataclasses
import json

import pytest
import torch

from uavkernels.errors import DataWarning, InputError
from uavkernels.experiments import compare
from uavkernels.models import Callback, train
from uavkernels.models.training import loop
from uavkernels.models.training.schedule import is_out_of_patience

from ..helpers import train_tiny
from .test_resuming import assert_same_run, stop_after

pytestmark = pytest.mark.usefixtures("blank_plots")


def script_aps(monkeypatch, *aps):
    """Make the next validations give these APs, overall and for each class.

    Their other figures are those of the first, as each would take longer than its steps.
    """
    make_detector, usual = loop.TrainingLoop._detector, loop.TrainingLoop._score
    left, first = list(aps), []

    def score(self, baseline, bars):
        if not first:
            first.append(usual(self, make_detector(self, baseline), bars))
        ap = left.pop(0)
        classes = [dataclasses.replace(row, ap=ap) for row in first[0].classes]
        return dataclasses.replace(first[0], ap=ap, classes=classes)

    monkeypatch.setattr(loop.TrainingLoop, "_detector", lambda _, baseline=None: baseline)
    monkeypatch.setattr(loop.TrainingLoop, "_score", score)


class Watcher(Callback):
    """Notes each call, and acts at one of them."""

    def __init__(self, at=None, act=None):
        self.calls, self.at, self.act = [], at, act

    def on_step(self, state):
        assert state.losses["class"] > 0
        self.note("step", state)

    def on_validation(self, state):
        assert (state.folder / "best.safetensors").exists()
        self.note("validation", state)

    def note(self, *call):
        torch.rand(3)  # The run must not depend on the random state that a callback leaves.
        self.calls.append((call[0], call[1].step))
        if self.calls[-1] == self.at:
            self.act(call[1])


def test_an_exception_in_a_callback_loses_nothing(dataset, finished_run):
    calls = []
    for at in [("step", 1), ("validation", 2), ("step", 4)]:
        watcher = Watcher(at, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_tiny(dataset, epochs=2, resume=True, callbacks=[watcher])
        calls += watcher.calls
    assert calls == [("step", 1), ("step", 2), ("validation", 2), ("step", 3), ("step", 4)]
    run = train_tiny(dataset, epochs=2, resume=True).weights.parent
    assert_same_run(run, finished_run(epochs=2))


@pytest.mark.parametrize(
    "length", [{"epochs": 2}, pytest.param({"epochs": None, "minutes": 60}, marks=pytest.mark.slow)]
)
def test_a_callback_stops_the_run_with_weights_and_so_does_its_repetition(dataset, length):
    watcher = Watcher(("step", 1), lambda state: state.stop())
    result = train_tiny(dataset, callbacks=[watcher], **length)
    assert (result.steps, result.stopped_by) == (1, "callback")
    assert watcher.calls == [("step", 1), ("validation", 1)]
    run = result.weights.parent
    assert compare(run).groups[0].runs[0].steps == 1
    assert_same_run(train(config=run, out=dataset / "again", progress=False).weights.parent, run)


@pytest.mark.slow
def test_a_run_that_a_callback_stopped_can_go_on(dataset, finished_run):
    watcher = Watcher(("validation", 2), lambda state: state.stop())
    run = train_tiny(dataset, epochs=2, callbacks=[watcher]).weights.parent
    assert train(config=run, out=run, resume=True, progress=False).stopped_by is None
    assert_same_run(run, finished_run(epochs=2))
    assert json.loads((run / "run.json").read_text())["record"]["stopped_at"] is None


@pytest.mark.parametrize("callbacks", [Callback(), [Callback], [print]])
def test_what_is_no_list_of_callbacks_is_refused_at_once(callbacks):
    with pytest.raises(InputError, match="callbacks must be"):
        train("absent", callbacks=callbacks)


@pytest.mark.parametrize(
    ("aps", "patience", "stops"),
    [
        ([0.3, 0.2, 0.3], 2, True),
        ([0.3, 0.2, 0.4], 1, False),
        ([0.3, 0.2], 2, False),
        ([0.3, 0.2], 0, False),
        ([0.0, 0.0, 0.0], 1, False),
    ],
)
def test_patience_counts_validations_since_the_best(aps, patience, stops):
    assert is_out_of_patience(aps, patience) == stops


def test_patience_is_counted_across_a_resume_and_a_stopped_run_stays_stopped(dataset, monkeypatch):
    script_aps(monkeypatch, 0.3, 0.2, 0.1)
    options = {"epochs": 5, "validations": 5, "patience": 2, "batch_size": 4}
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, **options)
    for _ in range(2):
        result = train_tiny(dataset, resume=True, **options)
        assert (result.steps, result.stopped_by, result.scores.ap) == (3, "patience", 0.3)
    assert compare(result.weights.parent).groups[0].ap.mean == 0.3


def test_patience_that_cannot_act_is_warned_of(dataset, monkeypatch):
    stop_after(monkeypatch, 0)
    with pytest.warns(DataWarning, match="can't stop"), pytest.raises(KeyboardInterrupt):
        train_tiny(dataset, epochs=30, patience=3)
