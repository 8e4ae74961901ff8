"""The starting weights as a rival, which fine-tuning has to beat."""

import statistics
from dataclasses import dataclass

from uavkernels.data.dataset import pair_classes
from uavkernels.data.division import digests
from uavkernels.metrics.scores import Scores
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.building import build_model
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.training.job import Job
from uavkernels.runtime.card import InferenceSettings
from uavkernels.settings import Settings


@dataclass(frozen=True)
class Baseline:
    """The start's own network and way of scanning, with the data's classes."""

    network: DetectionModel
    inference: InferenceSettings
    known: tuple[int, ...]  # The indices of the data's classes that it has learned.
    obstacle: str | None  # Why it can't be the run's result, however well it scores.


class StartScores(Settings):
    """What a checkpoint keeps of a baseline."""

    scores: Scores
    known: tuple[int, ...]
    obstacle: str | None

    @property
    def knows_all(self) -> bool:
        return len(self.known) == len(self.scores.classes)

    def fair_ap(self, scores: Scores) -> float:
        """Return the AP over the classes that the start knows, as a new one would hide a loss."""
        if self.knows_all:
            return scores.ap
        rows = [scores.classes[index] for index in self.known]
        return statistics.fmean([row.ap or 0.0 for row in rows if row.objects] or [0.0])

    def beats(self, trained: Scores) -> bool:
        return self.fair_ap(self.scores) > self.fair_ap(trained)


def why_not_scored(start: InitialWeights, job: Job) -> str | None:
    """Return the reason why the starting weights can find nothing in the val split, if any."""
    if start.inference is None:
        return "their neck is new"
    if (pair_classes(job.validation.classes, start.classes)[job.validation.labels] < 0).all():
        names = ", ".join(category.name for category in start.classes)
        return f"they know none of the val split's classes, only {names}"
    return None


def make_baseline(start: InitialWeights, job: Job, trained: DetectionModel) -> Baseline:
    """Return the baseline of a run that trains the network `trained`. All ranks must call it."""
    assert start.inference is not None
    classes = job.training.classes
    network = build_model(start.preset.config.replace(num_classes=len(classes)))
    start.load_into(network, classes)
    rows = pair_classes(classes, start.classes)
    new = [name for (_, name), row in zip(classes, rows, strict=True) if row < 0]
    views = [
        (own.size, own.tiled, own.ground_resolution, own.bands)
        for own in (start.inference, job.inference)
    ]

    obstacle = None
    if seen := _count_seen(start, job):
        obstacle = f"the start was trained on {seen} of the val images, which lifts its score"
    elif new:
        obstacle = f"the start does not know {', '.join(new)}"
    elif network.config != trained.deployable().config or views[0] != views[1]:
        obstacle = "the start has another config or input than this run"
    known = tuple(index for index, row in enumerate(rows) if row >= 0)
    return Baseline(network.eval().to(job.device), start.inference, known, obstacle)


def _count_seen(start: InitialWeights, job: Job) -> int:
    seen = set(start.trained_on)
    return sum(own in seen for own in digests(job.validation, job.ranks.share)) if seen else 0
