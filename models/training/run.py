"""Sets up a training run from a user's arguments."""

import math
import os
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uavkernels.data.coco import read_splits
from uavkernels.data.dataset import Split
from uavkernels.data.sampling import TrainingSamples, scale_for_tiles
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import unused_folder
from uavkernels.models.catalog import Preset, preset
from uavkernels.models.devices import choose_device
from uavkernels.models.hsf_detr import HSFDETR
from uavkernels.models.training.loop import TimeLimit, TrainingLoop, TrainingResult, batches
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.record import RunRecord
from uavkernels.models.training.schedule import Schedule
from uavkernels.models.training.stepper import Stepper
from uavkernels.models.weights import Inference

DUPLICATE_IOU = 0.55


def train(
    data: str | os.PathLike[str],
    model: str = "hsf-detr",
    out: str | os.PathLike[str] | None = None,
    *,
    epochs: int | None = None,
    minutes: float | None = None,
    device: str | None = None,
    workers: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> TrainingResult:
    """Trains a model from scratch on a COCO-format data set.

    Args:
        data: the set's folder, or its training annotations. It needs a train and a val split.
        model: a model's name.
        out: the folder for weights, log and curves; by default a new one under `runs`.
        epochs: the schedule's length; by default the recipe's.
        minutes: fits the whole run into about this time, in place of `epochs`.
        device: by default a CUDA GPU if there is one, else the CPU.
        workers: processes that load data; by default none on a CPU.
        seed: for the initial weights, the order of the data and the augmentation.
        progress: whether to show progress bars.
        options: changes to the model's config and to its recipe.
    """
    start = time.monotonic()
    _check_arguments(epochs, minutes, workers, seed)
    config, recipe = _configure(model, options if epochs is None else options | {"epochs": epochs})
    target_device = choose_device(device)
    if workers is None:
        workers = 0 if target_device.type == "cpu" else min(4, os.cpu_count() or 1)

    training, validation = read_splits(Path(data), "train", "val")
    validation = validation.with_classes(training.classes)
    config = config.replace(num_classes=len(training.classes))
    scale = scale_for_tiles(training, recipe.size) if recipe.tiled else 1.0
    _warn_of_crowds(training, recipe, scale, config.num_queries)
    inference = Inference(
        size=recipe.size,
        tiled=recipe.tiled,
        scale=scale,
        duplicate_iou=DUPLICATE_IOU if config.matches_per_object > 1 else None,
    )

    record = RunRecord(unused_folder(Path("runs", model)) if out is None else Path(out))
    record.update_settings(model=model, data=os.fspath(data), seed=seed, minutes=minutes)
    record.update_settings(config=config.model_dump(), recipe=recipe.model_dump())
    length: Schedule | TimeLimit
    if minutes is None:
        steps = recipe.epochs * math.ceil(len(training) / recipe.batch_size)
        length = Schedule(steps, min(recipe.validations, recipe.epochs))
        record.update_settings(steps=steps)
    else:
        length = TimeLimit(start, 60 * minutes)

    torch.manual_seed(seed)
    stepper = Stepper(HSFDETR(config).to(target_device), recipe)
    samples = TrainingSamples(training, recipe, scale, seed, workers)
    stream = batches(samples, recipe.batch_size, workers, target_device)
    return TrainingLoop(stepper, validation, inference, record).run(stream, length, progress)


def _check_arguments(
    epochs: int | None, minutes: float | None, workers: int | None, seed: int
) -> None:
    if epochs is not None and minutes is not None:
        raise InputError("give epochs or minutes, not both")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be above 0, not {minutes}")
    if workers is not None and workers < 0:
        raise InputError(f"workers must be at least 0, not {workers}")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be from 0 to 2**63 - 1, not {seed}")


def _configure(model: str, options: dict[str, Any]) -> Preset:
    config, recipe = preset(model)
    if "num_classes" in options:
        raise InputError("num_classes comes from the data set, and cannot be set for training")
    known = [*type(config).model_fields, *Recipe.model_fields]
    for name in options.keys() - set(known):
        raise InputError(f"there is no option {name!r}; the options are {', '.join(known)}")
    for_recipe = {name: value for name, value in options.items() if name in Recipe.model_fields}
    for_config = {name: value for name, value in options.items() if name not in for_recipe}
    return Preset(config.replace(**for_config), recipe.replace(**for_recipe))


def _warn_of_crowds(split: Split, recipe: Recipe, scale: float, queries: int) -> None:
    def most_in_one_input(index: int) -> int:
        boxes, _ = split.objects(index)
        if not recipe.tiled or len(boxes) <= queries:
            return len(boxes)
        tiles = (boxes[:, :2] + boxes[:, 2:]) / 2 * scale // recipe.size[::-1]
        return int(np.unique(tiles, axis=0, return_counts=True)[1].max())

    count, index = max((most_in_one_input(index), index) for index in range(len(split)))
    if count > queries:
        warnings.warn(
            f"{split.paths[index]} puts {count} objects in one input, but the model has "
            f"{queries} queries and finds no more than that; raise the option num_queries",
            DataWarning,
            stacklevel=3,
        )
