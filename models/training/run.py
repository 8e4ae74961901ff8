"""Training, as users call it."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from uavkernels.errors import InputError
from uavkernels.files import unused_folder
from uavkernels.models.catalog import build_model, preset
from uavkernels.models.training.job import Job, check_length
from uavkernels.models.training.loop import TrainingLoop, TrainingResult
from uavkernels.models.training.record import refuse_to_overwrite
from uavkernels.models.training.schedule import Schedule, TimeLimit
from uavkernels.settings import Settings, apply_options


def configure(model: str, options: dict[str, Any], *more: Settings) -> list[Any]:
    """A model's config and recipe, and any more settings, changed by a user's options."""
    if "num_classes" in options:
        raise InputError("num_classes comes from the data set, and cannot be set for training")
    return apply_options(options, *preset(model), *more)


def run_folder(out: str | os.PathLike[str] | None, name: str, resume: bool) -> Path:
    if out is None and resume:
        raise InputError("to go on with a run, give its folder as out")
    return unused_folder(Path("runs", name)) if out is None else Path(out)


def train(
    data: str | os.PathLike[str],
    model: str = "hsf-detr",
    out: str | os.PathLike[str] | None = None,
    *,
    epochs: int | None = None,
    minutes: float | None = None,
    resume: bool = False,
    pretrained: bool = False,
    device: str | None = None,
    workers: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> TrainingResult:
    """Trains a model on a COCO-format data set.

    Args:
        data: the set's folder, or its training annotations. It needs a train and a val split.
        model: a model's name.
        out: the folder for weights, log and curves; by default a new one under `runs`.
        epochs: the schedule's length; by default the recipe's.
        minutes: fits the whole run into about this time, in place of `epochs`.
        resume: goes on from the checkpoint in `out`, which must have the same settings.
        pretrained: starts AutoUAVFormer's backbone from timm's weights.
        device: by default a CUDA GPU if there is one, else the CPU.
        workers: processes that load data; by default none on a CPU.
        seed: for the initial weights, the order of the data and the augmentation.
        progress: whether to show progress bars.
        options: changes to the model's config and to its recipe.
    """
    start = time.monotonic()
    check_length(epochs, minutes)
    config, recipe = configure(model, options if epochs is None else options | {"epochs": epochs})
    folder = run_folder(out, model, resume)
    refuse_to_overwrite(folder, resume)
    job = Job.prepare(Path(data), config, recipe, device, workers, seed)

    torch.manual_seed(seed)
    network = build_model(job.config, pretrained)
    settings = {"model": model, "minutes": minutes, "pretrained": pretrained, **job.settings()}
    by_epochs = Schedule(
        recipe.epochs * job.steps_per_epoch, min(recipe.validations, recipe.epochs)
    )
    loop = TrainingLoop(network, job, folder, settings)
    loop.run(by_epochs if minutes is None else TimeLimit(start, 60 * minutes), progress)
    return loop.result()
