"""Training, as users call it."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from uavkernels.errors import DataWarning, InputError
from uavkernels.files import locked
from uavkernels.interruption import cleaning_up_on_signals
from uavkernels.models.catalog import Preset, preset
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.building import build_model
from uavkernels.models.networks.config import ModelConfig
from uavkernels.models.training.arguments import Request, as_saved, check_length, configure
from uavkernels.models.training.callbacks import Callback, StopAt
from uavkernels.models.training.checkpoint import saved_settings
from uavkernels.models.training.finetuning import open_initial_weights
from uavkernels.models.training.finetuning.baseline import Baseline, make_baseline, why_not_scored
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.training.folder import run_folder
from uavkernels.models.training.freezing import frozen_names, warn_if_untrained
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop, TrainingResult
from uavkernels.models.training.provenance import describe_run
from uavkernels.models.training.ranks import join_ranks
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.repeating import Original
from uavkernels.models.training.schedule import Replay, Schedule, TimeLimit
from uavkernels.models.training.sets import Paths, Sets, as_paths
from uavkernels.models.training.tiling_choice import may_choose_tiles
from uavkernels.progress import notices

DEFAULT_MODEL = "hsf-detr"


def train(
    data: Paths = (),
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    resume: bool = False,
    weights: str | os.PathLike[str] | None = None,
    pretrained: bool = False,
    format: str | None = None,
    class_map: Mapping[str, str] | None = None,
    loose: Paths = (),
    backgrounds: Paths = (),
    device: str | None = None,
    workers: int | None = None,
    seed: int | None = None,
    compile: bool | None = None,
    callbacks: Sequence[Callback] = (),
    tensorboard: bool = False,
    progress: bool = True,
    **options: Any,
) -> TrainingResult:
    """Train a model. Under `torchrun`, every rank must call it, and they train it together.

    Args:
        data: The data set's folder or index file, or a list of several, whose classes are joined
            by name. Of a set with no val split, a fifth is held out.
        model: The model's name. By default it is the one that `weights` suit, else "hsf-detr".
        out: The folder for the weights, log and curves. By default it is a new one under `runs`.
        config: A `run.json`, or a run's folder, which gives all that is not stated here. Alone, it
            repeats that run.
        epochs: The length of the run. By default the recipe decides.
        minutes: Fits the whole run into about this time, in place of `epochs`.
        resume: Whether to go on from the checkpoint in `out`, whose options it keeps.
        weights: What to start from: our weights file, a run's folder, a bundled name, or a D-FINE
            or RT-DETR checkpoint in transformers' format, by its folder or its name on the hub.
        pretrained: Whether a timm backbone starts from timm's weights.
        format: The labels' format, where the data has several.
        class_map: A new name for some of the labels' classes, as in `{"UAV": "drone"}`.
        loose: Those of the sets whose boxes are too wide, and are shrunk onto their objects.
        backgrounds: Pictures and videos that hold none of the classes, as files, folders or
            patterns. They teach what not to report.
        device: Where to train. By default it is a CUDA GPU if there is one, else the CPU.
        workers: The number of processes that load data. By default there are none on a CPU,
            and on a GPU their number follows the cores.
        seed: Decides the initial weights, the order of the data and the augmentation. By default
            it is 0.
        compile: Whether the backbone and neck run through `torch.compile`.
        callbacks: Are called after each step and validation, and may stop the run.
        tensorboard: Whether to log for TensorBoard too.
        progress: Whether to show progress bars, and what was loaded.
        **options: Changes to the model's config and to its recipe, such as `freeze` and `patience`.

    Returns:
        The path of the best `weights`, their `scores` on the val split, the number of `steps`, and
        this process's `rank`. `start_scores` are those of the starting weights, or None.
        `stopped_by` is "patience" or "callback" if the run ended early, or None.
    """
    began = time.monotonic()
    check_length(epochs, minutes)
    _check_callbacks(callbacks)
    given = Request(
        data=as_paths(data),
        format=format,
        class_map=class_map,
        loose=as_paths(loose),
        backgrounds=as_paths(backgrounds),
        weights=weights,
        pretrained=pretrained,
        model=model,
        minutes=minutes,
        seed=seed,
        compile=compile,
        options=options if epochs is None else options | {"epochs": epochs},
    )
    ranks = join_ranks(device)
    say = partial(notices(progress and ranks.leads).print, soft_wrap=True)
    original = None if config is None else ranks.from_leader(lambda: Original.open(config, given))
    request = original.request() if original else given
    start = _open_start(request)
    name = start.model if start else request.model or DEFAULT_MODEL
    # This refuses another run's folder before the data is read.
    saved = ranks.from_leader(lambda: saved_settings(run_folder(out, name, resume)))
    base = as_saved(start.preset if start else preset(name), saved)
    with ranks.one_voice():
        stated = original.options(name, base, start) if original else dict(request.options)
    job = Job.prepare(
        Sets(request.data, request.class_map or {}, request.loose, request.backgrounds),
        *_configure(base, stated, original),
        device=device,
        workers=workers,
        seed=request.seed or 0,
        format=request.format,
        ranks=ranks,
        trained_on=start.trained_on if start else (),
        may_tile=may_choose_tiles(stated, saved),
    )

    with cleaning_up_on_signals(job.frames.cleanup) if job.frames else nullcontext():
        network = _build_network(job, start, request.pretrained, saved is not None, say)
        baseline = _baseline(start, job, network, say)
        settings = _settings(request, name, job)
        folder = ranks.from_leader(lambda: run_folder(out, name, resume))
        provenance = describe_run(request, name, job, network, start, folder)
        with ranks.one_voice():
            length = _length(request, original, job, began, say)
            if original:
                original.warn_of_changes(provenance.record, settings, job)
        if original and not callbacks and (step := original.stopped_by_callback_at(folder)):
            say(f"a callback stopped that run at step {step}, so this one stops there too")
            callbacks = [StopAt(step)]
        with locked(folder) if ranks.leads else nullcontext():
            loop = TrainingLoop(
                network,
                job,
                folder,
                settings,
                tensorboard,
                callbacks=callbacks,
                baseline=baseline,
                provenance=provenance,
            )
            if request.compile:
                loop.stepper.compile()
            loop.run(length, progress)
    return loop.result()


def _check_callbacks(callbacks: object) -> None:
    if not (isinstance(callbacks, Sequence) and all(isinstance(c, Callback) for c in callbacks)):
        raise InputError("callbacks must be a list of instances of uavkernels.models.Callback")


def _open_start(request: Request) -> InitialWeights | None:
    if request.weights is None:
        return None
    if request.pretrained:
        raise InputError("give weights or pretrained, not both")
    return open_initial_weights(request.weights, request.model)


def _configure(
    base: Preset, options: dict[str, Any], original: Original | None
) -> tuple[ModelConfig, Recipe]:
    try:
        config, recipe = configure(base, options)
    except InputError as error:
        if original is None:
            raise
        raise InputError(f"in {original.path} or beside it: {error}") from None
    return config, recipe


def _settings(request: Request, model: str, job: Job) -> dict[str, Any]:
    """Return what a resume must not change. Checkpoints hold it, so it has no path."""
    return {
        "model": model,
        "minutes": request.minutes,
        "pretrained": request.pretrained,
        **job.settings(),
        "weights": request.weights and Path(request.weights).name,
    }


def _build_network(
    job: Job,
    start: InitialWeights | None,
    pretrained: bool,
    resumes: bool,
    say: Callable[[str], None],
) -> DetectionModel:
    torch.manual_seed(job.seed)
    network, classes = build_model(job.config, pretrained), job.training.classes
    frozen = frozen_names(network, job.recipe.freeze)
    # A checkpoint replaces every tensor, and the weights of that name may be others by now.
    if start is not None and (not resumes or start.is_foreign):
        for line in start.load_into(network, classes):
            say(line)
    if frozen and not resumes and job.ranks.leads:
        backbone = network.backbone.state_dict(prefix="backbone.") if pretrained else ()
        warn_if_untrained(network, frozen, start.learned(network, classes) if start else backbone)
        sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
        count = sum(sizes[name] for name in frozen & sizes.keys())
        say(f"frozen: {count:,} of {sum(sizes.values()):,} parameters")
    return network


def _baseline(
    start: InitialWeights | None, job: Job, network: DetectionModel, say: Callable[[str], None]
) -> Baseline | None:
    if start is None:
        return None
    if reason := why_not_scored(start, job):
        say(f"the starting weights are not scored, as {reason}")
        return None
    return make_baseline(start, job, network)


def _length(
    request: Request, original: Original | None, job: Job, began: float, say: Callable[[str], None]
) -> Schedule | TimeLimit | Replay:
    recipe = job.recipe
    validations = recipe.validations if request.minutes else min(recipe.validations, recipe.epochs)
    if recipe.patience and recipe.patience >= validations - 1:
        warnings.warn(
            f"patience {recipe.patience} can't stop a run of {validations} validations early; "
            "raise the option validations, which is at most one an epoch",
            DataWarning,
            stacklevel=3,
        )
    if request.minutes is None:
        return Schedule(recipe.epochs * job.steps_per_epoch, validations)
    if original and (replayed := original.length(job)):
        say(f"taking the {original.file.steps} steps of that run; give minutes to time them anew")
        return replayed
    return TimeLimit(began, 60 * request.minutes)
