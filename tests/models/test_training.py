import itertools
import json
import multiprocessing
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning, DivergenceError, InputError
from uavkernels.models import Detector, Recipe, Target, create_model, evaluate, train
from uavkernels.models.catalog import preset
from uavkernels.models.training import schedule as schedule_module
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job
from uavkernels.models.training.schedule import (
    Pacer,
    Schedule,
    TimeLimit,
    fit_schedule,
    learning_rate,
    trim_schedule,
)
from uavkernels.models.training.stepper import Stepper, make_optimizers

from ..helpers import TINY_MODEL, WHOLE, editing, labels_path, some_targets, train_tiny

ONE_TO_ONE = {"matches_per_object": 1, "dense_matches": 0}
NO_AUGMENTATION = dict.fromkeys(
    ("mosaic", "zoom", "shift", "flip", "hue", "saturation", "brightness"), 0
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


@pytest.mark.usefixtures("blank_plots")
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


@pytest.mark.parametrize("side", [160, pytest.param(640, marks=pytest.mark.slow)])
def test_the_full_model_takes_steps(side):
    stepper = Stepper(create_model("hsf-detr", num_classes=10), Recipe())
    images = torch.rand(1, 3, side, side)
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


@pytest.mark.usefixtures("blank_plots")
def test_the_seed_decides_the_weights_whatever_the_workers(dataset):
    runs = [
        train_tiny(dataset, str(i), seed=seed, workers=workers, **WHOLE)
        for i, (seed, workers) in enumerate([(1, 0), (1, 2), (2, 0)])
    ]
    first, second, other = (
        Detector.load(run.weights).model.backbone.stem.conv.weight for run in runs
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("ids", [(1, 7, 90), (0, 1, 2)])
@pytest.mark.usefixtures("blank_plots")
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
    # In a larger tile, so untrained a model might spend all its queries on the padding.
    detections = Detector.load(result.weights, tile=64).predict(dataset / "val", 0)[0].detections
    given = dict(zip(("car", "truck", "person"), ids, strict=True))
    assert detections
    assert all(detection.category_id == given[detection.label] for detection in detections)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.usefixtures("blank_plots")
def test_one_image_a_batch_of_eight_and_an_odd_size(dataset, tiled):
    with editing(dataset, "train") as content:
        content["images"] = content["images"][:1]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] == 0]
    result = train_tiny(dataset, batch_size=8, size=(100, 150), tiled=tiled, **WHOLE)
    assert result.steps == 1
    assert Detector.load(result.weights).inference.size == (100, 150)


@pytest.mark.usefixtures("blank_plots")
def test_more_objects_than_queries_is_warned_of(dataset):
    with editing(dataset, "train") as content:
        content["annotations"] += [
            {**content["annotations"][0], "bbox": [i % 50, i // 50, 5, 5]} for i in range(2000)
        ]
    with pytest.warns(DataWarning, match=r"0000\.jpg puts 20\d\d objects.*num_queries"):
        train_tiny(dataset, denoising_queries=10)


@pytest.mark.usefixtures("blank_plots")
def test_minutes_become_a_saved_count_of_steps(dataset):
    result = train_tiny(dataset, epochs=None, minutes=0.01)
    assert json.loads(result.weights.with_name("run.json").read_text())["steps"] == result.steps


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


@pytest.mark.parametrize("stalls", [{}, {0: 27}, {0: 27, 1: 20}, {0: 27, 9: 8}, {0: 100}])
def test_slow_first_steps_and_stalls_do_not_end_a_timed_run_early(monkeypatch, stalls):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(schedule_module, "time", clock)
    pacer, schedule, done = Pacer(TimeLimit(0, 150), Recipe(), lambda: 2), None, 0
    while schedule is None or done < schedule.steps:
        seconds = stalls.get(done, 0.7 if done % 4 == 0 else 0.3)
        clock.now, done = clock.now + seconds, done + 1
        schedule = pacer.after_step(done, seconds, schedule)
        clock.now += 2 * (schedule is not None and schedule.validates_after(done))
    assert 138 < clock.now < 153


def test_a_run_whose_steps_are_all_slow_still_ends_on_time(monkeypatch):
    monkeypatch.setattr(schedule_module, "time", SimpleNamespace(monotonic=lambda: 60))
    pacer = Pacer(TimeLimit(0, 100), Recipe(), lambda: 2)
    assert [pacer.after_step(done, 30, None) for done in (1, 2)] == [None, Schedule(3, 1)]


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


def test_accumulated_batches_act_as_one_large_batch():
    images, targets, gradients = torch.rand(4, 3, 64, 64), some_targets(5, 2, 0, 1), []
    for accumulate in (1, 2):
        torch.manual_seed(0)
        model = create_model("hsf-detr-nano", num_classes=3, **TINY_MODEL | ONE_TO_ONE)
        stepper = Stepper(model, Recipe(accumulate=accumulate, max_gradient_norm=1e9))
        model.eval()  # BatchNorm sees each batch alone.
        assert stepper.step(images, targets, 0)
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("blank_plots")
def test_tensorboard_gets_the_losses_and_scores(dataset):
    result = train_tiny(dataset, epochs=2, tensorboard=True)
    events = EventAccumulator(str(result.weights.with_name("tensorboard"))).Reload()
    assert [[event.step for event in events.Scalars(tag)] for tag in ("loss/l1", "ap")] == [
        [2, 4]
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hsf-detr-nano", "autouavformer-nano"])
def test_a_compiled_run_has_the_same_losses(dataset, model):
    options = {"epochs": 1, "size": 64, "batch_size": 4, "progress": False}
    runs = [train(dataset, model, dataset / str(on), compile=on, **options) for on in (False, True)]
    plain, compiled = (json.loads(r.weights.with_name("metrics.jsonl").read_text()) for r in runs)
    assert compiled["loss_l1"] == pytest.approx(plain["loss_l1"], rel=0.02)
    assert Detector.load(runs[1].weights).predict(dataset / "val")


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
def test_tiny_boxes_keep_their_size_in_bfloat16(name):
    """One step of bfloat16 at the right edge of this frame is 7.5 pixels."""
    model, images = create_model(name, num_classes=1), torch.rand(1, 3, 64, 1920)
    boxes = torch.tensor([[1918.5, 30, 3, 3], [1001, 11, 2, 2]]) / torch.tensor([1920, 64] * 2)
    with torch.autocast("cpu", torch.bfloat16):
        losses = [
            model(
                images,
                [Target(torch.tensor([0, 0]), boxes - torch.tensor([pixels / 1920, 0, 0, 0]))],
            )
            for pixels in (0, 1)
        ]
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses[0].values())
    assert losses[0]["l1"] != losses[1]["l1"]
    centres = model.fuse().bfloat16()(images.bfloat16()).boxes[..., 0]
    assert (centres != centres.bfloat16()).any()


def test_loader_workers_keep_flat_memory_over_ten_epochs_of_200000_boxes(dataset):
    def private_megabytes():
        reports = (Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers)
        return sum(int(re.search(r"Private_Dirty: +(\d+)", text)[1]) for text in reports) / 1024

    with editing(dataset, "train") as content:
        content["images"] = [content["images"][0] | {"id": id} for id in range(100)]
        content["annotations"] = [
            {"image_id": i % 100, "category_id": 1, "bbox": [i % 119, i % 89, 4, 4]}
            for i in range(200_000)
        ]
    settings = configure(
        preset("hsf-detr-nano"), {"size": 64, "batch_size": 10, "num_queries": 2000}
    )
    others = set(multiprocessing.active_children())
    stream = Job.prepare(dataset, *settings, "cpu", 2, 0).batches()
    used = []
    for _ in range(10):
        assert sum(len(images) for images, _ in itertools.islice(stream, 10)) == 100
        workers = set(multiprocessing.active_children()) - others
        used.append(private_megabytes())
    assert len(workers) == 2
    assert used[-1] - used[2] < 10
