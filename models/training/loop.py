"""The training loop."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor
from torch.utils.data import DataLoader

from uavkernels.data.dataset import Split
from uavkernels.data.sampling import TrainingSamples
from uavkernels.metrics.coco import Scores
from uavkernels.models.boxes import to_centres
from uavkernels.models.detector import Detector
from uavkernels.models.evaluation import score_split
from uavkernels.models.structures import Target
from uavkernels.models.training.record import WEIGHTS_FILE, RunRecord
from uavkernels.models.training.schedule import (
    CALIBRATION_SHARE,
    Schedule,
    fit_schedule,
    learning_rate,
)
from uavkernels.models.training.stepper import Stepper
from uavkernels.models.weights import Inference
from uavkernels.progress import progress_bars

LOG_EVERY = 20


@dataclass(frozen=True)
class TrainingResult:
    weights: Path
    scores: Scores  # Of those weights, on the validation split.
    steps: int


@dataclass(frozen=True)
class TimeLimit:
    start: float  # By time.monotonic().
    seconds: float


def batches(
    samples: TrainingSamples, batch_size: int, workers: int, device: torch.device
) -> Iterator[tuple[Tensor, list[Target]]]:
    """An endless stream; the samples themselves shuffle each epoch."""
    height, width = samples.augmentation.size
    sides = torch.tensor([width, height, width, height])
    loader = DataLoader(samples, batch_size, num_workers=workers, collate_fn=list)
    for batch in loader:
        pixels = torch.stack([torch.from_numpy(sample.pixels) for sample in batch]).to(device)
        targets = [
            Target(
                torch.from_numpy(sample.labels).to(device),
                to_centres(torch.from_numpy(sample.boxes) / sides).to(device),
            )
            for sample in batch
        ]
        yield pixels.permute(0, 3, 1, 2) / 255, targets


class TrainingLoop:
    def __init__(
        self, stepper: Stepper, validation: Split, inference: Inference, record: RunRecord
    ) -> None:
        self.stepper, self.validation = stepper, validation
        self.inference, self.record = inference, record
        self.best: Scores | None = None

    def run(
        self,
        stream: Iterator[tuple[Tensor, list[Target]]],
        length: Schedule | TimeLimit,
        show: bool,
    ) -> TrainingResult:
        schedule = length if isinstance(length, Schedule) else None
        step_seconds: list[float] = []
        recent: list[dict[str, float] | None] = []
        done, start = 0, time.monotonic()
        with progress_bars(show) as bars:
            task = bars.add_task("training", total=schedule.steps if schedule else None, note="")
            while schedule is None or done < schedule.steps:
                step_start = time.monotonic()
                rate = learning_rate(done, schedule, self.stepper.recipe)
                recent.append(self.stepper.step(*next(stream), rate))
                done += 1
                bars.advance(task)

                validates = schedule is not None and schedule.validates_after(done)
                if validates or len(recent) == LOG_EVERY:
                    row = {"step": done, "seconds": time.monotonic() - start, "learning_rate": rate}
                    losses = _mean_losses(recent)
                    bars.update(task, note=f"loss {sum(losses.values()):.2f}")
                    row |= losses | {"skipped": recent.count(None)}
                    if validates:
                        scores = self._validate(bars)
                        row |= {"ap": scores.ap, "ap50": scores.ap50}
                        bars.console.print(
                            f"step {done}: AP {scores.ap:.3f}, AP50 {scores.ap50:.3f}"
                        )
                    self.record.log(row)
                    recent = []
                if validates:
                    self.record.plot()

                if schedule is None and isinstance(length, TimeLimit):
                    step_seconds.append(time.monotonic() - step_start)
                    schedule = self._calibrate(step_seconds, length)
                    if schedule is not None:
                        self.record.update_settings(steps=schedule.steps)
                        bars.update(task, total=schedule.steps)
        assert self.best is not None
        return TrainingResult(self.record.folder / WEIGHTS_FILE, self.best, done)

    def _detector(self, inference: Inference) -> Detector:
        return Detector(self.stepper.average, self.validation.classes, inference)

    def _validate(self, bars: Progress) -> Scores:
        scores = score_split(self._detector(self.inference), self.validation, bars)
        if self.best is None or scores.ap >= self.best.ap:
            self.best = scores
            tuned = self.inference.replace(threshold=round(scores.threshold, 3))
            self._detector(tuned).save(self.record.folder / WEIGHTS_FILE)
        return scores

    def _calibrate(self, step_seconds: list[float], limit: TimeLimit) -> Schedule | None:
        """None until enough steps have been timed."""
        if (
            len(step_seconds) < 2
            or time.monotonic() - limit.start < CALIBRATION_SHARE * limit.seconds
        ):
            return None
        detector, split = self._detector(self.inference), self.validation
        image_seconds: list[float] = []
        for index in range(0, len(split), max(1, len(split) // 7)):
            start = time.monotonic()
            detector.find(split.read_image(index), threshold=0)
            image_seconds.append(time.monotonic() - start)
        validation_seconds = 1.1 * statistics.median(image_seconds) * len(split) + 1
        seconds_left = limit.start + limit.seconds - time.monotonic()
        return fit_schedule(step_seconds, validation_seconds, seconds_left, self.stepper.recipe)


def _mean_losses(steps: list[dict[str, float] | None]) -> dict[str, float]:
    taken = [losses for losses in steps if losses is not None]
    names = taken[0] if taken else ()
    return {f"loss_{name}": statistics.fmean(losses[name] for losses in taken) for name in names}
