"""The data and settings of a training run, checked before its first step."""

import itertools
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from uavkernels.data.coco import read_training_splits
from uavkernels.data.dataset import Split
from uavkernels.data.sampling import TrainingSamples, scale_for_tiles
from uavkernels.errors import DataWarning, InputError
from uavkernels.models.boxes import to_centres
from uavkernels.models.config import ModelConfig
from uavkernels.models.devices import choose_device
from uavkernels.models.inference import Inference
from uavkernels.models.structures import Target
from uavkernels.models.training.recipe import Recipe

DUPLICATE_IOU = 0.55

Batch = tuple[Tensor, list[Target]]


def check_length(epochs: int | None, minutes: float | None) -> None:
    if epochs is not None and minutes is not None:
        raise InputError("give epochs or minutes, not both")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be above 0, not {minutes}")


@dataclass(frozen=True)
class Job:
    config: ModelConfig
    recipe: Recipe
    inference: Inference
    training: Split
    validation: Split
    device: torch.device
    workers: int
    seed: int

    @classmethod
    def prepare(
        cls,
        data: Path,
        config: ModelConfig,
        recipe: Recipe,
        device: str | None,
        workers: int | None,
        seed: int,
    ) -> Self:
        if workers is not None and workers < 0:
            raise InputError(f"workers must be at least 0, not {workers}")
        if not 0 <= seed < 2**32:
            raise InputError(f"seed must be from 0 to 2**32 - 1, not {seed}")
        chosen = choose_device(device)
        if workers is None:
            workers = 0 if chosen.type == "cpu" else min(4, os.cpu_count() or 1)
        training, validation = read_training_splits(data)
        scale = scale_for_tiles(training, recipe.size) if recipe.tiled else 1.0
        _warn_of_crowds(training, recipe, scale, config.num_queries)
        inference = Inference(
            size=recipe.size,
            tiled=recipe.tiled,
            scale=scale,
            duplicate_iou=DUPLICATE_IOU if config.matches_per_object > 1 else None,
        )
        config = config.replace(num_classes=len(training.classes))
        return cls(config, recipe, inference, training, validation, chosen, workers, seed)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training) / self.recipe.batch_size)

    def settings(self) -> dict[str, Any]:
        """What decides the weights. The labels' checksum lets the data move, but not change."""
        labels = [
            array.tobytes()
            for split in (self.training, self.validation)
            for array in (split.starts, split.boxes, split.labels)
        ]
        checksum = zlib.crc32(b"".join(labels))
        return {
            **self.config.model_dump(),
            **self.recipe.model_dump(),
            "seed": self.seed,
            "labels_checksum": checksum,
        }

    def batches(self, first_step: int = 0, plain: bool = False) -> Iterator[Batch]:
        """An endless stream. `plain` turns mosaics and zoom off."""
        recipe = self.recipe.replace(mosaic=0, zoom=0) if plain else self.recipe
        samples = TrainingSamples(
            self.training, recipe, self.inference.scale, self.seed, self.workers
        )
        indices = itertools.count(first_step * recipe.batch_size)
        sides = torch.tensor(recipe.size[::-1] * 2)
        for batch in DataLoader(
            samples, recipe.batch_size, sampler=indices, num_workers=self.workers, collate_fn=list
        ):
            pixels = torch.from_numpy(np.stack([sample.pixels for sample in batch])).to(self.device)
            targets = [
                Target(
                    torch.from_numpy(sample.labels).to(self.device),
                    to_centres(torch.from_numpy(sample.boxes) / sides).to(self.device),
                )
                for sample in batch
            ]
            yield pixels.permute(0, 3, 1, 2) / 255, targets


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
            stacklevel=4,
        )
