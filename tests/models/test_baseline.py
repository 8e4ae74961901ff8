"""Fine-tuning against its starting weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from uavkernels.errors import DataWarning
from uavkernels.models import evaluate, train

from ..helpers import editing, labels_path
from .test_callbacks import script_aps
from .test_resuming import stop_after

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture
def tune(dataset, finished_run):
    usual = {"weights": finished_run(), "epochs": 1, "batch_size": 4, "progress": False}

    def tune(**options):
        return train(dataset, out=dataset.parent / "tuned", **usual | options)

    return tune


def holds_the_same(file, other):
    first, second = load_file(file), load_file(other)
    return all(torch.equal(first[name], second[name]) for name in first)


def rename(dataset, **names):
    for split in ("train", "val"):
        with editing(dataset, split) as content:
            for category in content["categories"]:
                category["name"] = names.get(category["name"], category["name"])


def test_a_better_start_stays_the_best_also_across_a_resume(tune, finished_run, monkeypatch):
    script_aps(monkeypatch, 0.5, 0.3, 0.2)
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            tune(epochs=2)
    with pytest.warns(DataWarning, match=r"from 0\.5000 to 0\.3000, so .* holds the starting"):
        result = tune(epochs=2, resume=True)
    assert result.scores.ap == result.start_scores.ap == 0.5
    assert holds_the_same(result.weights, finished_run() / "best.safetensors")
    assert not holds_the_same(result.weights, result.weights.with_name("tuned.safetensors"))


@pytest.mark.filterwarnings("error::uavkernels.errors.DataWarning")
@pytest.mark.slow
def test_weights_that_overtake_the_start_replace_it(tune, dataset, finished_run, monkeypatch):
    script_aps(monkeypatch, 0.5, 0.3, 0.6)
    result = tune(epochs=2)
    assert (result.scores.ap, result.start_scores.ap) == (0.6, 0.5)
    assert not holds_the_same(result.weights, finished_run() / "best.safetensors")
    assert not result.weights.with_name("tuned.safetensors").exists()
    assert result.start_scores.threshold == evaluate(dataset, finished_run()).threshold


def score_the_training_images(dataset):
    shutil.copy(labels_path(dataset, "train"), labels_path(dataset, "val"))
    shutil.copytree(dataset / "train", dataset / "val", dirs_exist_ok=True)


@pytest.mark.filterwarnings("ignore:.*lifts the scores")
@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda data: rename(data, truck="boat"), {}, "start knows .* does not know boat"),
        (score_the_training_images, {}, "trained on 4 of the val images"),
        pytest.param(
            lambda _: None, {"num_queries": 8}, "another config or input", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda _: None, {"size": 96}, "another config or input", marks=pytest.mark.slow
        ),
    ],
)
def test_a_start_that_cannot_be_the_result_is_not_kept_but_told_of(
    tune, dataset, finished_run, monkeypatch, change, options, reason
):
    change(dataset)
    script_aps(monkeypatch, 0.5, 0.3)
    with pytest.warns(DataWarning, match=f"lowered the val AP.*{reason}"):
        result = tune(**options)
    assert result.scores.ap == 0.3
    assert not holds_the_same(result.weights, finished_run() / "best.safetensors")


@pytest.mark.slow
def test_a_start_that_knows_no_class_is_not_scored(tune, dataset, capsys):
    rename(dataset, car="a", truck="b", person="c")
    with pytest.warns(DataWarning, match="learned nothing yet.*class_head"):
        assert tune(progress=True, freeze="decoder").start_scores is None
    assert "not scored, as they know none" in capsys.readouterr().err
