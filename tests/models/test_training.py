import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning, DivergenceError, InputError
from uavkernels.models import Detector, Recipe, Target, create_model, evaluate, train
from uavkernels.models.tensor_file import read_tensors, write_tensors
from uavkernels.models.training.loop import Checkpoint
from uavkernels.models.training.muon import orthogonalise
from uavkernels.models.training.schedule import Schedule, fit_schedule, learning_rate, trim_schedule
from uavkernels.models.training.stepper import Stepper, make_optimizers

from ..helpers import TINY_MODEL, TINY_RUN, editing, labels_path, some_targets

NO_AUGMENTATION = dict.fromkeys(
    ("mosaic", "zoom", "shift", "flip", "hue", "saturation", "brightness"), 0
)


def train_tiny(dataset, name="run", **options):
    return train(
        dataset, "hsf-detr-nano", dataset.parent / name, **{"epochs": 1, **TINY_RUN, **options}
    )


def overfit(folder, model, images, **options):
    """AP50 on the training images themselves."""
    write_synthetic_set(folder / "set", train=images, val=0, size=(128, 96))
    labels_path(folder / "set", "val").write_text(labels_path(folder / "set", "train").read_text())
    (folder / "set" / "val").rmdir()
    (folder / "set" / "val").symlink_to("train")
    settings = {"size": (96, 128), "tiled": False, "batch_size": images, "validations": 1}
    result = train(
        folder / "set",
        model,
        folder / "run",
        progress=False,
        **settings,
        **NO_AUGMENTATION,
        **options,
    )
    return result.scores.ap50


def test_the_nano_model_learns(tmp_path):
    assert overfit(tmp_path, "hsf-detr-nano", 2, epochs=100, norm_momentum=0.2) > 0.8


@pytest.mark.slow
def test_the_full_model_overfits_a_few_images(tmp_path):
    options = {
        "learning_rate": 3e-4,
        "decay_share": 0.5,
        "denoising_queries": 20,
        "num_queries": 50,
    }
    assert overfit(tmp_path, "hsf-detr", 4, epochs=250, **options) > 0.9


def test_the_full_model_takes_steps_at_640():
    stepper = Stepper(create_model("hsf-detr", num_classes=10), Recipe())
    images = torch.rand(1, 3, 640, 640)
    targets = [Target(torch.tensor([3]), torch.tensor([[0.5, 0.5, 0.04, 0.03]]))]
    before = stepper.model.backbone.stem.conv.weight.clone()
    for _ in range(2):
        assert stepper.step(images, targets, 1e-4) is not None
    assert not torch.equal(stepper.model.backbone.stem.conv.weight, before)


def test_a_run_leaves_weights_a_log_and_curves(dataset):
    result = train_tiny(dataset, epochs=2)
    run = result.weights.parent
    assert {path.name for path in run.iterdir()} == {
        "best.safetensors",
        "checkpoint.safetensors",
        "curves.png",
        "metrics.jsonl",
        "run.json",
    }
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [2, 4]
    assert max(row["ap"] for row in rows) == result.scores.ap
    assert Image.open(run / "curves.png").width > 500
    assert evaluate(dataset, result.weights, progress=False) == result.scores


def test_the_seed_decides_the_weights_whatever_the_workers(dataset):
    runs = [
        train_tiny(dataset, str(i), seed=seed, workers=workers)
        for i, (seed, workers) in enumerate([(1, 0), (1, 2), (2, 0)])
    ]
    first, second, other = (
        Detector.load(run.weights).model.backbone.stem.conv.weight for run in runs
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("ids", [(1, 7, 90), (0, 1, 2)])
def test_category_ids_come_back_as_given(dataset, ids):
    """The val file numbers the same names in another order."""
    for split, own in (("train", ids), ("val", ids[::-1])):
        with editing(dataset, split) as content:
            for category in content["categories"]:
                category["id"] = own[category["id"] - 1]
            for annotation in content["annotations"]:
                annotation["category_id"] = own[annotation["category_id"] - 1]
    result = train_tiny(dataset)
    assert tuple(row.id for row in result.scores.classes) == ids
    detections = Detector.load(result.weights).predict(dataset / "val", 0)[0].detections
    given = dict(zip(("car", "truck", "person"), ids, strict=True))
    assert detections
    assert all(detection.category_id == given[detection.label] for detection in detections)


@pytest.mark.parametrize("tiled", [False, True])
def test_one_image_a_batch_of_eight_and_an_odd_size(dataset, tiled):
    with editing(dataset, "train") as content:
        content["images"] = content["images"][:1]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] == 0]
    result = train_tiny(dataset, batch_size=8, size=(100, 150), tiled=tiled)
    assert result.steps == 1
    assert Detector.load(result.weights).inference.size == (100, 150)


def test_more_objects_than_queries_is_warned_of(dataset):
    with editing(dataset, "train") as content:
        content["annotations"] += [
            {**content["annotations"][0], "bbox": [i % 50, i // 50, 5, 5]} for i in range(2000)
        ]
    with pytest.warns(DataWarning, match=r"0000\.jpg puts 20\d\d objects.*num_queries"):
        train_tiny(dataset, denoising_queries=10)


def test_minutes_become_a_saved_count_of_steps(dataset):
    result = train_tiny(dataset, epochs=None, minutes=0.01)
    assert json.loads(result.weights.with_name("run.json").read_text())["steps"] == result.steps


def test_an_earlier_run_is_never_overwritten(dataset, monkeypatch):
    weights = train_tiny(dataset).weights
    before = weights.read_bytes()
    with pytest.raises(InputError, match="earlier run"):
        train_tiny(dataset, seed=1)
    assert weights.read_bytes() == before
    monkeypatch.chdir(dataset.parent)
    folders = [
        train(dataset, "hsf-detr-nano", epochs=1, **TINY_RUN).weights.parent for _ in range(2)
    ]
    assert [folder.name for folder in folders] == ["hsf-detr-nano", "hsf-detr-nano-2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 1}, "not both"),
        ({"epochs": None, "minutes": float("nan")}, "minutes"),
        ({"epochs": 0}, "epochs"),
        ({"size": 8}, "size"),
        ({"seed": -1}, "seed"),
        ({"device": "abacus"}, "device abacus"),
        ({"lr": 1}, "no option 'lr'.*learning_rate"),
        ({"num_classes": 2}, "comes from the data"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(dataset, options, message):
    with pytest.raises(InputError, match=message):
        train_tiny(dataset, **options)
    assert not (dataset.parent / "run").exists()


def test_a_nan_step_changes_nothing_and_repeated_ones_stop_the_run():
    stepper = Stepper(
        create_model("hsf-detr-nano", num_classes=1, **TINY_MODEL), Recipe(optimizer="muon")
    )
    images = torch.rand(2, 3, 64, 64)
    targets = [Target(torch.tensor([0]), torch.tensor([[0.5, 0.5, 0.2, 0.2]]))] * 2

    def floats():
        states = [*stepper.model.state_dict().values(), *stepper.average.state_dict().values()]
        return torch.cat([tensor.flatten() for tensor in states if tensor.is_floating_point()])

    assert stepper.step(images, targets, 1e-3)
    before = floats()
    assert stepper.step(images * torch.nan, targets, 1e-3) is None
    assert torch.equal(floats(), before)
    assert stepper.step(images, targets, 1e-3)
    for _ in range(9):
        stepper.step(images * torch.nan, targets, 1e-3)
    with pytest.raises(DivergenceError):
        stepper.step(images * torch.nan, targets, 1e-3)


def stop_after(monkeypatch, steps):
    step, taken = Stepper.step, []

    def counted(*arguments):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(step(*arguments))
        return taken[-1]

    monkeypatch.setattr(Stepper, "step", counted)


@pytest.mark.parametrize(
    ("steps", "precision"), [(0, "float32"), (3, "float32"), (7, "float32"), (3, "float16")]
)
def test_a_stopped_run_resumes_to_the_same_weights(dataset, monkeypatch, steps, precision):
    """The last stop falls in the final stage, which has no mosaics."""
    options = {"epochs": 4, "plain_share": 0.4, "denoising_queries": 8, "precision": precision}
    unbroken = train_tiny(dataset, "unbroken", **options).weights
    with monkeypatch.context() as patch:
        stop_after(patch, steps)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset, **options)
    resumed = train_tiny(dataset, resume=True, **options).weights
    with pytest.raises(InputError, match="saved with seed 0, not 1"):
        train_tiny(dataset, resume=True, seed=1, **options)
    for name in ("best.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(
            load_file(resumed.with_name(name)), load_file(unbroken.with_name(name)), rtol=0, atol=0
        )
    assert len(resumed.with_name("metrics.jsonl").read_text().splitlines()) == 4


def test_a_checkpoint_that_names_no_precision_is_float32(dataset):
    path = train_tiny(dataset).weights.with_name("checkpoint.safetensors")
    tensors, header = read_tensors(path, Checkpoint)
    del header.settings["precision"]
    write_tensors(path, tensors, header)
    assert b"precision" not in path.read_bytes()
    assert train_tiny(dataset, resume=True).steps == header.done
    with pytest.raises(InputError, match="saved with precision float32, not bfloat16"):
        train_tiny(dataset, resume=True, precision="bfloat16")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_step_under_autocast_is_close_to_a_float32_one(precision):
    """Also in its gradients' size, so float16's loss scale has been taken out again."""

    def step(name):
        torch.manual_seed(0)
        model, types = create_model("hsf-detr-nano", num_classes=3, **TINY_MODEL), []
        model.lateral4.register_forward_hook(lambda *call: types.append(call[2].dtype))
        stepper = Stepper(model, Recipe(precision=name, max_gradient_norm=1e9))
        batch = torch.rand(2, 3, 64, 64), some_targets(2, 3)
        losses = next(filter(None, (stepper.step(*batch, 0) for _ in range(9))))
        assert set(types) == {getattr(torch, name)}
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        return sum(losses.values()), float(model.decoder.class_heads[-1].bias.grad.norm())

    assert step(precision) == pytest.approx(step("float32"), rel=0.3)


def test_a_run_that_saved_no_progress_does_not_block_its_folder(dataset, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 0)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(dataset)
    assert train_tiny(dataset, learning_rate=1e-4).weights.exists()


def test_weights_without_their_checkpoint_are_not_resumed_over(dataset):
    train_tiny(dataset).weights.with_name("checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="earlier run"):
        train_tiny(dataset, resume=True)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_each_parameter_has_one_optimiser_and_norms_have_no_decay(optimizer):
    model = create_model("hsf-detr-nano")
    groups = [
        g for o in make_optimizers(model, Recipe(optimizer=optimizer)) for g in o.param_groups
    ]
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(
        map(id, model.parameters())
    )
    assert all(
        (p.dim() > 1) == (group["weight_decay"] > 0) for group in groups for p in group["params"]
    )


@pytest.mark.parametrize("shape", [(3, 8, 40), (3, 40, 8)])
def test_orthogonalise_evens_the_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape)))
    assert 0.6 < values.min() < values.max() < 1.25


def test_the_learning_rate_warms_up_holds_and_decays():
    recipe = Recipe(learning_rate=1, warmup_steps=10, decay_share=0.5)
    rates = [learning_rate(done, Schedule(100, 1), recipe) for done in (0, 9, 50, 75, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.02])
    assert learning_rate(99, Schedule(100, 1), Recipe()) == 1e-4


def test_a_fitted_schedule_ends_on_time_and_validates_last():
    schedule = fit_schedule([3.0] + [0.5] * 99, 10, 800, Recipe())
    assert 760 < (schedule.steps - 100) * 0.5 + schedule.validations * 10 <= 800
    validated = [done for done in range(1, schedule.steps + 1) if schedule.validates_after(done)]
    assert (len(validated), validated[-1]) == (schedule.validations, schedule.steps)
    assert fit_schedule([1, 1], 60, -5, Recipe()) == Schedule(3, 1)


@pytest.mark.parametrize(
    ("done", "pace", "seconds_left", "steps"),
    [
        (400, 0.5, 320, 1000),
        (400, 0.1, 320, 1000),
        (400, 0.6, 320, 900),
        (400, 0.5, -9, 700),
        (999, 9, 0, 1000),
        (1000, 9, 0, 1000),
    ],
)
def test_a_slowed_run_is_trimmed_but_never_extended_or_cut_dead(done, pace, seconds_left, steps):
    assert trim_schedule(Schedule(1000, 2), done, pace, 10, seconds_left) == Schedule(steps, 2)
