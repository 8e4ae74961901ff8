import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import uavkernels
from uavkernels.errors import DataWarning, InputError
from uavkernels.models import create_model
from uavkernels.models.tensor_file import under
from uavkernels.models.training.freezing import freeze_parameters, frozen_names

from ..helpers import LEAN_MODEL, some_targets, train_tiny
from .test_resuming import stop_after

pytestmark = pytest.mark.usefixtures("blank_plots")


def assert_frozen(run, start, prefixes):
    """The live model and its average both keep those tensors, and every other part has moved."""
    before, saved = (
        load_file(start / "best.safetensors"),
        load_file(run / "checkpoint.safetensors"),
    )
    for tensors in (under("model.", saved), under("average.", saved)):
        moved = {name for name in before if not torch.equal(before[name], tensors[name])}
        free = {name for name in before if not name.startswith(prefixes)}
        assert moved <= free
        assert {name.split(".")[0] for name in moved} == {name.split(".")[0] for name in free}
    assert not any(name.startswith(prefixes) for name in under("optimizer.", saved))


@pytest.fixture(scope="module")
def model():
    return create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL)


@pytest.mark.parametrize("optimizer", ["muon", pytest.param("adamw", marks=pytest.mark.slow)])
def test_frozen_tensors_and_statistics_stay_through_decay_and_a_resume(
    dataset, finished_run, monkeypatch, optimizer
):
    options = {"weights": finished_run(), "freeze": "backbone,lateral4", "optimizer": optimizer}
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, **options)
    run = train_tiny(dataset, resume=True, **options).weights.parent
    assert_frozen(run, finished_run(), ("backbone.", "lateral4."))


@pytest.mark.parametrize(
    ("wanted", "parts"),
    [
        ("neck", {"lateral3", "lateral4", "lateral5", "pyramid"}),
        ("lateral", {"lateral3", "lateral4", "lateral5"}),
        ("decoder.class_heads", {"decoder"}),
    ],
)
def test_a_part_or_a_prefix_chooses_the_tensors(model, wanted, parts):
    assert {name.split(".")[0] for name in frozen_names(model, [wanted])} == parts


def test_a_whole_name_is_not_taken_for_a_prefix():
    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(11)))
    assert frozen_names(layers, ["1"]) == {"1.weight", "1.bias"}


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (["head"], "nothing is named 'head'; the parts are backbone, .*decoder, neck$"),
        (["backbone.a.b"], "backbone holds stem, "),
        (["backbone", "neck", "decoder"], "leaves nothing to train"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused(model, wanted, message):
    with pytest.raises(InputError, match=message):
        frozen_names(model, wanted)


def test_freezing_random_weights_is_warned_of(dataset, monkeypatch):
    stop_after(monkeypatch, 0)
    with pytest.warns(DataWarning, match="learned nothing"), pytest.raises(KeyboardInterrupt):
        train_tiny(dataset, freeze="backbone")


def test_a_frozen_backbone_has_no_backward_pass():
    model, work = create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL), []
    for wanted in ([], ["backbone"]):
        freeze_parameters(model, frozen_names(model, wanted))
        with uavkernels.backend("reference"):
            loss = sum(model(torch.rand(2, 3, 64, 64), some_targets(1, 1)).values())
            with FlopCounterMode(display=False) as counter:
                loss.backward()
        work.append(counter.get_total_flops())
    assert work[1] < 0.8 * work[0]
