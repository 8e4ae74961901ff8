"""Makes ordinary models of a supernet's candidates, and scores them as they will predict."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import torch
from torch import nn

from uavkernels.data.dataset import Split
from uavkernels.errors import DataWarning
from uavkernels.metrics.scores import Scores, score
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.models.training.job import Job
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.search.fitness import Scorer, calibration_batches, estimating_statistics
from uavkernels.search.settings import SearchSettings
from uavkernels.search.supernet import Supernet

# Detectors are kept from their timing to their scoring, up to this many parameters in all.
MOST_KEPT_PARAMETERS = 30_000_000


def job_for(job: Job, architecture: Architecture) -> Job:
    """Return the job with a candidate's config, and with the pictures at its scale."""
    assert isinstance(job.config, AutoUAVFormerConfig)
    config = job.config.replace(architecture=architecture)
    scale = job.inference.scale * config.input_scale / job.config.input_scale
    return replace(job, config=config, inference=job.inference.replace(scale=scale))


@contextmanager
def ignoring_crowds() -> Iterator[None]:
    """Drop the advice to use more queries. A candidate with too few just scores lower."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has a crowd", DataWarning)
        yield


class Extractor:
    """Gives each candidate the BatchNorm statistics of the same inputs from `job.training`.

    With 0 `calibration_inputs` they stay the supernet's, but only if it is all of one width.
    """

    def __init__(self, supernet: Supernet, job: Job, calibration_inputs: int) -> None:
        self.supernet, self.job = supernet, job
        if supernet.space.size_choices:
            calibration_inputs = max(1, calibration_inputs)
        self._calibration = calibration_batches(job, calibration_inputs)
        kept = MOST_KEPT_PARAMETERS // sum(weight.numel() for weight in supernet.parameters())
        self.detector: Callable[[Architecture], Detector] = lru_cache(kept)(self._detector)

    @torch.no_grad()
    def model(self, architecture: Architecture) -> AutoUAVFormer:
        """Return a candidate as an ordinary model."""
        model = self.supernet.extract(architecture).eval()
        if self._calibration:
            norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
            with estimating_statistics(norms):
                model.encode(torch.cat(self._calibration))
        return model

    def score(
        self,
        architectures: Sequence[Architecture],
        on_image: Callable[[], None] = lambda: None,
        split: Split | None = None,
    ) -> list[Scores]:
        """Score candidates, by default on `job.validation`. `on_image` is called once an image."""
        split = self.job.validation if split is None else split
        scores, done = [], 0
        for architecture in architectures:
            found = []
            with ignoring_crowds():
                for detections in self.detector(architecture).find(split.images(), SCORE_FLOOR):
                    found.append(detections)
                    done += 1
                    if done % len(architectures) == 0:
                        on_image()
            scores.append(score(split, found))
        return scores

    def _detector(self, architecture: Architecture) -> Detector:
        inference = job_for(self.job, architecture).inference
        return Detector(self.model(architecture), self.job.training.classes, inference)


def scoring_tools(
    supernet: Supernet, job: Job, settings: SearchSettings
) -> tuple[Extractor, Extractor | Scorer]:
    """Return what makes a search's models, and what scores its candidates on `job.validation`."""
    if settings.front or supernet.space.size_choices:
        extractor = Extractor(supernet, job, settings.calibration_inputs)
        return extractor, extractor
    # These models are only timed or fine-tuned, which needs no statistics of their own.
    return Extractor(supernet, job, 0), Scorer(supernet, job, settings.calibration_inputs)
