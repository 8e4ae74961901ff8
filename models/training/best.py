"""Keeps a run's best weights, which in fine-tuning may be those that it started from."""

from dataclasses import dataclass
from pathlib import Path

from uavkernels.metrics.scores import Scores
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.training.finetuning.baseline import Baseline, StartScores
from uavkernels.models.training.job import Job
from uavkernels.models.weights import WEIGHTS_FILE, save_weights
from uavkernels.runtime.card import InferenceSettings

TUNED_FILE = "tuned.safetensors"  # The best trained weights, while the starting ones are better.


def save_scored(
    path: Path, model: DetectionModel, job: Job, inference: InferenceSettings, scores: Scores
) -> None:
    """Save a job's weights, with its recipe's threshold or else the best one of these scores."""
    threshold = job.recipe.threshold
    if threshold is None:
        threshold = round(scores.threshold, 3)
    save_weights(
        path,
        model,
        job.validation.classes,
        inference.replace(threshold=threshold),
        job.division.trained_on if job.division else (),
        job.also_trained_on,
    )


@dataclass
class BestWeights:
    """Every rank keeps the scores, and the leader writes the files."""

    job: Job
    folder: Path
    trained: Scores | None = None
    start: StartScores | None = None

    @property
    def scores(self) -> Scores | None:
        """Return the scores of the run's weights file."""
        return self.start.scores if self.start and self._keeps_start() else self.trained

    def offer_start(self, baseline: Baseline, scores: Scores) -> None:
        self.start = StartScores(scores=scores, known=baseline.known, obstacle=baseline.obstacle)
        if self._keeps_start():
            self._save(WEIGHTS_FILE, baseline.network, baseline.inference, scores)

    def offer(self, model: DetectionModel, scores: Scores) -> None:
        """Save trained weights, unless earlier ones scored higher."""
        earlier = self.trained
        if earlier and earlier.protocol == scores.protocol and scores.ap < earlier.ap:
            return
        self.trained = scores
        if self._keeps_start():
            self._save(TUNED_FILE, model, self.job.inference, scores)
            return
        self._save(WEIGHTS_FILE, model, self.job.inference, scores)
        if self.start and self.job.ranks.leads:
            (self.folder / TUNED_FILE).unlink(missing_ok=True)

    def setback(self) -> str | None:
        """Return what to tell the user if training has not reached the starting weights' score."""
        start, trained = self.start, self.trained
        if start is None or trained is None or not start.beats(trained):
            return None
        where = "" if start.knows_all else " on the classes that the start knows"
        before, after = start.fair_ap(start.scores), start.fair_ap(trained)
        fact = f"fine-tuning lowered the val AP{where} from {before:.4f} to {after:.4f}"
        file = self.folder / WEIGHTS_FILE
        if start.obstacle:
            return f"{fact}. {file} holds the tuned weights even so, as {start.obstacle}"
        return (
            f"{fact}, so {file} holds the starting weights, and {TUNED_FILE} the tuned ones; try "
            "a lower learning_rate, or freeze the backbone"
        )

    def _keeps_start(self) -> bool:
        if self.start is None or self.start.obstacle:
            return False
        return self.trained is None or self.start.beats(self.trained)

    def _save(
        self, name: str, model: DetectionModel, inference: InferenceSettings, scores: Scores
    ) -> None:
        if self.job.ranks.leads:
            save_scored(self.folder / name, model, self.job, inference, scores)
