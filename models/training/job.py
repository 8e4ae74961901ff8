"""The data and settings of a training run, checked before its first step."""

import itertools
import math
import warnings
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch

from uavkernels.data.dataset import Marks, Split
from uavkernels.data.division import Division
from uavkernels.errors import DataWarning, InputError
from uavkernels.models.deploy.devices import choose_device
from uavkernels.models.networks.config import AutoUAVFormerConfig, ModelConfig
from uavkernels.models.training.augmentation import stitch
from uavkernels.models.training.loading import Batch, choose_workers, count_lanes, load, to_batch
from uavkernels.models.training.pasting import Stamp, collect_stamps
from uavkernels.models.training.ranks import ALONE, Ranks
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.sampling import TrainingSamples, order_of, scale_for_tiles
from uavkernels.models.training.sets import Sets, read_sets
from uavkernels.models.training.tiling_choice import choose_tiles, with_rasters
from uavkernels.models.weights import inference_for
from uavkernels.runtime.card import InferenceSettings

DOTA_TILE = 1024
LEAST_OVERLAP = 0.05  # Boxes are joined by what two tiles both see.


@dataclass(frozen=True)
class Job:
    config: ModelConfig
    recipe: Recipe
    inference: InferenceSettings
    training: Split
    validation: Split
    device: torch.device
    workers: int
    seed: int
    division: Division | None = None  # Where `validation` was held out of a single split.
    ranks: Ranks = ALONE
    also_trained_on: tuple[str, ...] = ()  # As in the model card.
    frames: TemporaryDirectory[str] | None = None  # Holds the frames of background videos.

    @classmethod
    def prepare(
        cls,
        data: Path | Sets,
        config: ModelConfig,
        recipe: Recipe,
        device: str | None,
        workers: int | None,
        seed: int,
        format: str | None = None,
        ranks: Ranks = ALONE,
        trained_on: Collection[str] = (),
        may_tile: bool = False,
    ) -> Self:
        """Read and check the data. `trained_on` are the images that the starting weights saw."""
        if workers is not None and workers < 0:
            raise InputError(f"workers must be at least 0, not {workers}")
        if not 0 <= seed < 2**32:
            raise InputError(f"seed must be from 0 to 2**32 - 1, not {seed}")
        chosen = choose_device(ranks.device(device))
        with ranks.one_voice():
            sets = data if isinstance(data, Sets) else Sets([data])
            joined = read_sets(sets, format, seed, trained_on, ranks.share, recipe.bands)
            training = joined.training
            if recipe.scene_tile is None:
                is_scenes = training.protocol == "dota" and not recipe.tiled
                recipe = recipe.replace(scene_tile=max(DOTA_TILE, *recipe.size) * is_scenes)
            if may_tile:
                recipe = choose_tiles(recipe, training)
            if recipe.mining_rounds and not recipe.tiled:
                raise InputError("mining_rounds places crops, so it needs tiled=true")
            inference = with_rasters(_inference(training, recipe, config), training, recipe.bands)
            _warn_of_crowds(training, inference, config.num_queries)
        if workers is None:
            lanes = count_lanes(recipe.batch_size * recipe.accumulate * ranks.count, ranks.count)
            on_scenes = bool(recipe.scene_tile)
            workers = 0 if chosen.type == "cpu" else choose_workers(lanes // ranks.count, on_scenes)
        config = config.replace(num_classes=len(training.classes))
        return cls(
            config,
            recipe,
            inference,
            training,
            joined.validation,
            chosen,
            workers,
            seed,
            joined.division,
            ranks,
            joined.also_trained_on,
            joined.frames,
        )

    @cached_property
    def stamps(self) -> list[Stamp]:
        """The objects that are pasted into inputs."""
        if not self.recipe.paste:
            return []
        stamps = collect_stamps(self.training)
        if not stamps:
            message = "paste does nothing, as no training object lies on a plain background"
            warnings.warn(message, DataWarning, stacklevel=2)
        return stamps

    @property
    def inputs_per_step(self) -> int:
        return self.recipe.batch_size * self.recipe.accumulate * self.ranks.count

    @property
    def steps_per_epoch(self) -> int:
        views = order_of(self.training, self.recipe, self.seed).views_per_epoch
        return math.ceil(views / self.inputs_per_step)

    def settings(self) -> dict[str, Any]:
        """What decides the weights. The labels' checksum lets the data move, but not change."""
        labels = [
            array.tobytes()
            for split in (self.training, self.validation)
            for array in split.as_stated()
        ]
        checksum = zlib.crc32(b"".join(labels))
        return {
            **self.config.model_dump(),
            **self.recipe.model_dump(),
            "seed": self.seed,
            "ranks": self.ranks.count,
            "labels_checksum": checksum,
        }

    def batches(
        self, first_step: int = 0, plain: bool = False, false_alarms: Marks | None = None
    ) -> Iterator[Batch]:
        """This rank's inputs for each step, endlessly. `plain` turns mosaics and zoom off."""
        recipe = self.recipe.replace(mosaic=0, zoom=0, zoom_range=1) if plain else self.recipe
        samples = TrainingSamples(
            self.training,
            recipe,
            self.inference.scale,
            self.seed,
            self.workers,
            self.stamps,
            false_alarms,
            count_lanes(self.inputs_per_step, self.ranks.count),
        )
        own = recipe.batch_size * recipe.accumulate
        starts = itertools.count(
            first_step * self.inputs_per_step + self.ranks.rank * own, self.inputs_per_step
        )
        # To any other network, an object in a larger input is a smaller one.
        share = recipe.stitch if self.config.local and recipe.batch_size % 4 == 0 else 0
        loaded = load(samples, starts, own, self.workers, on_gpu=self.device.type == "cuda")
        for step, batch in enumerate(loaded, first_step):
            if int((step + 1) * share) > int(step * share):
                batch = [stitch(batch[first : first + 4]) for first in range(0, len(batch), 4)]
            yield to_batch(batch, self.device)


def _inference(training: Split, recipe: Recipe, config: ModelConfig) -> InferenceSettings:
    """Prediction sees objects at the size that training did."""
    whole = inference_for(config, InferenceSettings(size=recipe.size))
    if recipe.scene_tile:
        scale, overlap = (n / recipe.scene_tile for n in (max(recipe.size), recipe.scene_overlap))
        return whole.replace(tiled=True, scale=scale, tile_overlap=max(overlap, LEAST_OVERLAP))
    if recipe.tiled:
        scale = scale_for_tiles(training, recipe.size)
        if isinstance(config, AutoUAVFormerConfig):
            scale *= config.input_scale
        return inference_for(config, InferenceSettings(size=recipe.size, tiled=True, scale=scale))
    return whole


def _warn_of_crowds(split: Split, inference: InferenceSettings, queries: int) -> None:
    def most_in_one_input(index: int) -> int:
        boxes, _ = split.objects(index)
        if not inference.tiled or len(boxes) <= queries:
            return len(boxes)
        tiles = (boxes[:, :2] + boxes[:, 2:]) / 2 * inference.scale // inference.size[::-1]
        return int(np.unique(tiles, axis=0, return_counts=True)[1].max())

    count, index = max((most_in_one_input(index), index) for index in range(len(split)))
    if count > queries:
        warnings.warn(
            f"{split.paths[index]} puts {count} objects in one input, but the model has "
            f"{queries} queries there and learns from no more; raise the option num_queries",
            DataWarning,
            stacklevel=4,
        )
