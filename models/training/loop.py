"""The training loop."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from rich.progress import Progress

from uavkernels.metrics.coco import Scores
from uavkernels.models.base import DetectionModel
from uavkernels.models.detector import Detector
from uavkernels.models.evaluation import estimate_scoring_seconds, score_split
from uavkernels.models.tensor_file import Header, read_tensors, write_tensors
from uavkernels.models.training.job import Job
from uavkernels.models.training.record import (
    CHECKPOINT_FILE,
    WEIGHTS_FILE,
    Row,
    RunRecord,
    SavedSettings,
    check_same_settings,
)
from uavkernels.models.training.schedule import (
    Schedule,
    TimeLimit,
    fit_schedule,
    learning_rate,
    trim_schedule,
)
from uavkernels.models.training.stepper import Stepper
from uavkernels.models.weights import save_weights
from uavkernels.progress import progress_bars

LOG_EVERY = 20
CHECKPOINT_SECONDS = 60
PACE_STEPS = 100  # A multiple of LOG_EVERY, so that a checkpoint then loses no part of the log.


@dataclass(frozen=True)
class TrainingResult:
    weights: Path
    scores: Scores  # Of those weights, on the validation split.
    steps: int


class Checkpoint(Header):
    KEY: ClassVar[str] = "uavkernels_checkpoint"
    KIND: ClassVar[str] = "checkpoint"
    VERSION: ClassVar[int] = 1

    settings: SavedSettings
    schedule: Schedule
    done: int
    best: Scores | None
    log: list[Row]


class TrainingLoop:
    """Starts from the folder's checkpoint if there is one. A step depends on its number alone."""

    def __init__(
        self, model: DetectionModel, job: Job, folder: Path, settings: dict[str, Any]
    ) -> None:
        self.job, self.folder, self.settings = job, folder, settings
        self.stepper = Stepper(model.to(job.device), job.recipe)
        self.schedule: Schedule | None = None
        self.done, log = 0, []
        self.best: Scores | None = None
        if (folder / CHECKPOINT_FILE).exists():
            tensors, saved = read_tensors(folder / CHECKPOINT_FILE, Checkpoint)
            check_same_settings(folder / CHECKPOINT_FILE, saved.settings, settings)
            self.stepper.restore(tensors)
            self.schedule, self.done, self.best, log = (
                saved.schedule,
                saved.done,
                saved.best,
                saved.log,
            )
        self.record = RunRecord(folder, log)
        self._start = time.monotonic() - (log[-1]["seconds"] if log else 0)
        self._saved_at = time.monotonic()
        self._step_seconds: list[float] = []
        self._scoring_seconds = 0.0
        self._recent: list[dict[str, float] | None] = []

    def run(self, length: Schedule | TimeLimit, show: bool, title: str = "training") -> None:
        if self.schedule is None and isinstance(length, Schedule):
            self._fix_schedule(length)
        # A resumed run keeps its saved step count, whatever the time.
        clock = length if self.schedule is None and isinstance(length, TimeLimit) else None
        plain = self._is_plain()
        stream = self.job.batches(self.done, plain)
        with progress_bars(show) as bars:
            task = bars.add_task(title, total=None, note="")
            while self.schedule is None or self.done < self.schedule.steps:
                step_start = time.monotonic()
                self._guard_first_weights()
                if self._is_plain() and not plain:
                    plain, stream = True, self.job.batches(self.done, plain=True)
                batch, rate = next(stream), learning_rate(self.done, self.schedule, self.job.recipe)
                torch.manual_seed(
                    int(np.random.default_rng([self.job.seed, self.done]).integers(2**32))
                )
                self._recent.append(losses := self.stepper.step(*batch, rate))
                self.done += 1
                note = "skipped" if losses is None else f"loss {sum(losses.values()):.2f}"
                total = self.schedule.steps if self.schedule else None
                bars.update(task, completed=self.done, total=total, note=note)
                self._step_seconds.append(time.monotonic() - step_start)
                self._after_step(rate, bars)

                if clock is not None:
                    self._keep_time(clock)

    def result(self) -> TrainingResult:
        assert self.best is not None
        return TrainingResult(self.folder / WEIGHTS_FILE, self.best, self.done)

    def _keep_time(self, limit: TimeLimit) -> None:
        if self.schedule is None:
            if self.done >= 2 and limit.is_calibrated():
                self._scoring_seconds = estimate_scoring_seconds(
                    self._detector(), self.job.validation
                )
                self._fix_schedule(
                    fit_schedule(
                        self._step_seconds, self._scoring_seconds, limit.left(), self.job.recipe
                    )
                )
        elif self.done % PACE_STEPS == 0:
            pace = statistics.fmean(self._step_seconds[-2 * PACE_STEPS :])
            trimmed = trim_schedule(
                self.schedule, self.done, pace, self._scoring_seconds, limit.left()
            )
            if trimmed != self.schedule:
                self._fix_schedule(trimmed)

    def _is_plain(self) -> bool:
        share = self.job.recipe.plain_share
        return self.schedule is not None and self.done >= (1 - share) * self.schedule.steps

    def _fix_schedule(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.record.save_settings(self.settings | {"steps": schedule.steps})
        if self.done:
            self._save_checkpoint()

    def _guard_first_weights(self) -> None:
        """Weights with no checkpoint beside them could not be resumed, so one comes first."""
        validates_next = self.schedule is not None and self.schedule.validates_after(self.done + 1)
        if validates_next and not (self.folder / CHECKPOINT_FILE).exists():
            self._save_checkpoint()

    def _after_step(self, rate: float, bars: Progress) -> None:
        validates = self.schedule is not None and self.schedule.validates_after(self.done)
        is_last = self.schedule is not None and self.done == self.schedule.steps
        if not (validates or is_last or self.done % LOG_EVERY == 0):
            return
        taken = [losses for losses in self._recent if losses is not None]
        row: Row = {
            "step": self.done,
            "seconds": time.monotonic() - self._start,
            "learning_rate": rate,
        }
        for name in taken[0] if taken else ():
            row[f"loss_{name}"] = statistics.fmean(losses[name] for losses in taken)
        row["skipped"], self._recent = len(self._recent) - len(taken), []
        if validates:
            scores = self._validate(bars)
            row |= {"ap": scores.ap, "ap50": scores.ap50}
            bars.console.print(f"step {self.done}: AP {scores.ap:.3f}, AP50 {scores.ap50:.3f}")
        self.record.log(row)
        if validates or is_last:
            self.record.plot()
        if validates or is_last or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._save_checkpoint()

    def _detector(self) -> Detector:
        return Detector(self.stepper.average, self.job.training.classes, self.job.inference)

    def _validate(self, bars: Progress) -> Scores:
        scores = score_split(self._detector(), self.job.validation, bars)
        if self.best is None or scores.ap >= self.best.ap:
            self.best = scores
            tuned = self.job.inference.replace(threshold=round(scores.threshold, 3))
            save_weights(
                self.folder / WEIGHTS_FILE, self.stepper.average, self.job.training.classes, tuned
            )
        return scores

    def _save_checkpoint(self) -> None:
        if self.schedule is not None:
            header = Checkpoint(
                settings=self.settings,
                schedule=self.schedule,
                done=self.done,
                best=self.best,
                log=self.record.rows,
            )
            write_tensors(self.folder / CHECKPOINT_FILE, self.stepper.state(), header)
            self._saved_at = time.monotonic()
