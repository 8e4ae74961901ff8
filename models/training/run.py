"""Training, as users call it."""

import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from uavkernels.errors import InputError
from uavkernels.files import locked
from uavkernels.interruption import cleaning_up_on_signals
from uavkernels.models.catalog import preset
from uavkernels.models.networks.building import build_model
from uavkernels.models.training.arguments import as_saved, check_length, configure
from uavkernels.models.training.checkpoint import saved_settings
from uavkernels.models.training.finetuning import open_initial_weights
from uavkernels.models.training.folder import run_folder
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop, TrainingResult
from uavkernels.models.training.ranks import join_ranks
from uavkernels.models.training.schedule import Schedule, TimeLimit
from uavkernels.models.training.sets import Paths, Sets, as_paths
from uavkernels.models.training.tiling_choice import may_choose_tiles
from uavkernels.progress import notices

DEFAULT_MODEL = "hsf-detr"


def train(
    data: Paths,
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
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
    seed: int = 0,
    compile: bool = False,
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
        epochs: The length of the run. By default the recipe decides.
        minutes: Fits the whole run into about this time, in place of `epochs`.
        resume: Whether to go on from the checkpoint in `out`, whose options it keeps.
        weights: What to start from: our weights file, a run's folder, a bundled name, or a D-FINE
            or RT-DETR checkpoint in transformers' format, by its folder or its name on the hub.
        pretrained: Whether AutoUAVFormer's backbone starts from timm's weights.
        format: The labels' format, where the data has several.
        class_map: A new name for some of the labels' classes, as in `{"UAV": "drone"}`.
        loose: Those of the sets whose boxes are too wide, and are shrunk onto their objects.
        backgrounds: Pictures and videos that hold none of the classes, as files, folders or
            patterns. They teach what not to report.
        device: Where to train. By default it is a CUDA GPU if there is one, else the CPU.
        workers: The number of processes that load data. By default there are none on a CPU,
            and on a GPU their number follows the cores.
        seed: Decides the initial weights, the order of the data and the augmentation.
        compile: Whether the backbone and neck run through `torch.compile`.
        tensorboard: Whether to log for TensorBoard too.
        progress: Whether to show progress bars, and what was loaded.
        **options: Changes to the model's config and to its recipe.

    Returns:
        The path of the best `weights`, their `scores` on the val split, the number of `steps`, and
        this process's `rank`.
    """
    began = time.monotonic()
    check_length(epochs, minutes)
    if pretrained and weights is not None:
        raise InputError("give weights or pretrained, not both")
    start = None if weights is None else open_initial_weights(weights, model)
    name = start.model if start else model or DEFAULT_MODEL
    ranks = join_ranks(device)
    # This refuses another run's folder before the data is read.
    saved = ranks.from_leader(lambda: saved_settings(run_folder(out, name, resume)))
    config, recipe = configure(
        as_saved(start.preset if start else preset(name), saved),
        options if epochs is None else options | {"epochs": epochs},
    )
    may_tile = may_choose_tiles(options, saved)
    seen = start.trained_on if start else ()
    sets = Sets(as_paths(data), class_map or {}, as_paths(loose), as_paths(backgrounds))
    job = Job.prepare(sets, config, recipe, device, workers, seed, format, ranks, seen, may_tile)

    torch.manual_seed(seed)
    network = build_model(job.config, pretrained)
    # A checkpoint replaces every tensor, and the weights of that name may be others by now.
    if start is not None and (saved is None or start.is_foreign):
        for line in start.load_into(network, job.training.classes):
            notices(progress and ranks.leads).print(line, soft_wrap=True)
    settings = {"model": name, "minutes": minutes, "pretrained": pretrained, **job.settings()}
    settings["weights"] = weights and Path(weights).name
    by_epochs = Schedule(
        recipe.epochs * job.steps_per_epoch, min(recipe.validations, recipe.epochs)
    )
    folder = ranks.from_leader(lambda: run_folder(out, name, resume))
    with (
        locked(folder) if ranks.leads else nullcontext(),
        cleaning_up_on_signals(job.frames.cleanup) if job.frames else nullcontext(),
    ):
        loop = TrainingLoop(network, job, folder, settings, tensorboard)
        if compile:
            loop.stepper.compile()
        loop.run(by_epochs if minutes is None else TimeLimit(began, 60 * minutes), progress)
    return loop.result()
