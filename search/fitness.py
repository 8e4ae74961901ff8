"""Scores candidates with the weights that they inherit from the supernet."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from uavkernels.data.dataset import Split
from uavkernels.data.division import divide
from uavkernels.data.frames import ImageFrame
from uavkernels.data.joining import join_splits
from uavkernels.errors import InputError
from uavkernels.metrics.scores import Scores, score
from uavkernels.models.deploy.torch_runner import to_inputs, to_outputs
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.base import pad
from uavkernels.models.networks.layers.conv import fold_all
from uavkernels.models.training.job import Job
from uavkernels.ops.torch_internals import copy_each
from uavkernels.runtime.runner import Outputs
from uavkernels.runtime.scanning import SCORE_FLOOR, Scan, run_scans
from uavkernels.search.settings import SearchSettings
from uavkernels.search.supernet import Supernet


def hold_out(job: Job, settings: SearchSettings) -> Job:
    """Return a job that trains on most of the training images, and validates on the fitness's."""
    share = settings.fitness_share
    parts = divide(job.training, share, job.seed, "fitness")
    if parts is None:
        raise InputError(
            f"{job.training.source} has too few labelled images to hold out a fitness_share of "
            f"{share:g}"
        )
    rest, fitness = parts
    if seen := int(settings.fitness_seen * len(fitness)):
        both = thinned(fitness, len(fitness) - seen), thinned(rest, seen)
        fitness = join_splits(both, fitness.classes)
    return replace(job, training=rest, validation=fitness)


def thinned(split: Split, images: int) -> Split:
    """At most that many of its images, evenly spread. Half hold objects, if enough do."""
    has_objects = np.array([len(split.objects(index)[0]) > 0 for index in range(len(split))])
    labelled, empty = np.flatnonzero(has_objects), np.flatnonzero(~has_objects)
    wanted = min(len(labelled), math.ceil(images * max(0.5, has_objects.mean())))
    chosen = [
        group[np.linspace(0, len(group) - 1, min(count, len(group))).astype(int)]
        for group, count in ((labelled, wanted), (empty, images - wanted))
    ]
    return split.subset(np.unique(np.concatenate(chosen)), split.name)


def calibration_batches(job: Job, inputs: int) -> list[Tensor]:
    """Return padded training batches of one size, with at least so many inputs in all."""
    of_one_size = job.recipe.replace(accumulate=1, stitch=0)
    stream = replace(job, workers=0, recipe=of_one_size).batches()
    return [pad(next(stream)[0]).images for _ in range(math.ceil(inputs / job.recipe.batch_size))]


@contextmanager
def estimating_statistics(norms: Sequence[nn.BatchNorm2d]) -> Iterator[None]:
    """Let these layers take the statistics of the batch that passes, and then evaluate again."""
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1.0
    yield
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum


class Scorer:
    """Scores candidates that differ only in the encoder and the stages, on `job.validation`.

    It works on a copy, so the supernet never changes.
    """

    @torch.no_grad()
    def __init__(self, supernet: Supernet, job: Job, calibration_inputs: int) -> None:
        self.job = job
        self.supernet = copy.deepcopy(supernet).to(job.device).eval()
        for shared in (self.supernet.backbone, self.supernet.projections):
            fold_all(shared)
        self._norms = [m for m in self.supernet.neck.modules() if isinstance(m, nn.BatchNorm2d)]
        self._statistics = [b for b in self.supernet.neck.buffers() if b.is_floating_point()]
        self._inherited = [buffer.clone() for buffer in self._statistics]
        levels = map(self._levels, calibration_batches(job, calibration_inputs))
        self._calibration = [torch.cat(level) for level in zip(*levels, strict=True)]

    def score(
        self, architectures: Sequence[Architecture], on_image: Callable[[], None] = lambda: None
    ) -> list[Scores]:
        """Each batch is decoded, and goes through the backbone, once for all the candidates."""
        if not architectures:
            return []
        statistics = [self._own_statistics(architecture) for architecture in architectures]

        @torch.no_grad()
        def networks(pixels: np.ndarray) -> Iterator[Outputs]:
            padded = pad(to_inputs(pixels, self.job.device))
            levels = self._levels(padded.images)
            for architecture, own in zip(architectures, statistics, strict=True):
                copy_each(self._statistics, own)
                maps = self.supernet.mix(levels, architecture)
                yield to_outputs(self.supernet.decode(maps, padded.extent))

        split, by_image = self.job.validation, []
        scans = (Scan(ImageFrame(image), self.job.inference) for image in split.images())
        for found in run_scans(scans, networks, SCORE_FLOOR):
            by_image.append(found)
            on_image()
        return [score(split, found) for found in zip(*by_image, strict=True)]

    def _levels(self, images: Tensor) -> list[Tensor]:
        return self.supernet.project(self.supernet.backbone(images))

    @torch.no_grad()
    def _own_statistics(self, architecture: Architecture) -> list[Tensor]:
        """The neck's BatchNorm statistics for this architecture. No other part's depend on it."""
        if not self._calibration:
            return self._inherited
        copy_each(self._statistics, self._inherited)
        with estimating_statistics(self._norms):
            self.supernet.mix(self._calibration, architecture)
        return [buffer.clone() for buffer in self._statistics]
