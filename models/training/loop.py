"""The training loop."""

import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress, TaskID
from torch import Tensor

from uavkernels.data.dataset import Marks
from uavkernels.interruption import Interruption
from uavkernels.metrics.scores import Scores, score
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.tensor_file import read_tensors, under, write_tensors
from uavkernels.models.training.checkpoint import Checkpoint, check_same_settings
from uavkernels.models.training.evaluation import estimate_scoring_seconds, find_in_split
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.job import Job
from uavkernels.models.training.loading import Batch
from uavkernels.models.training.mining import NO_ALARMS, mine_false_alarms
from uavkernels.models.training.record import Row, RunRecord
from uavkernels.models.training.schedule import Pacer, Schedule, TimeLimit, learning_rate
from uavkernels.models.training.stepper import Stepper
from uavkernels.models.weights import WEIGHTS_FILE, save_weights
from uavkernels.progress import progress_bars

LOG_EVERY = 20
CHECKPOINT_SECONDS = 60
ALARMS_PREFIX = "false_alarms."


@dataclass(frozen=True)
class TrainingResult:
    weights: Path
    scores: Scores  # Of those weights, on the validation split.
    steps: int
    rank: int = 0


class TrainingLoop:
    """Starts from the folder's checkpoint if there is one. A step depends on its number alone.

    All ranks step and validate. Only the leader touches the folder.
    """

    def __init__(
        self,
        model: DetectionModel,
        job: Job,
        folder: Path,
        settings: dict[str, Any],
        tensorboard: bool = False,
    ) -> None:
        self.job, self.folder, self.settings, self.ranks = job, folder, settings, job.ranks
        self.stepper = Stepper(model.to(job.device), job.recipe, job.ranks)
        self.schedule: Schedule | None = None
        self.done, log = 0, []
        self.best: Scores | None = None
        self._unlogged: list[dict[str, float] | None] = []
        self._mined, self._false_alarms = 0, NO_ALARMS
        if checkpoint := self.ranks.from_leader(self._read_checkpoint):
            tensors, saved = checkpoint
            self.stepper.restore(tensors)
            self.schedule, self.done, self.best = saved.schedule, saved.done, saved.best
            log, self._unlogged = saved.log, list(saved.unlogged)
            if saved.mined:
                stored = under(ALARMS_PREFIX, tensors)
                self._false_alarms = Marks(*(stored[name].numpy() for name in Marks._fields))
                self._mined = saved.mined
        # A checkpoint is saved before each validation, so the run may have stopped in that.
        self._is_scored = not log or log[-1]["step"] != self.done or "ap" in log[-1]
        self._record = RunRecord(folder, log, tensorboard) if self.ranks.leads else None
        if job.division is not None and self.ranks.leads:
            job.division.save(folder)
        self._start = time.monotonic() - (log[-1]["seconds"] if log else 0)
        self._saved_at, self._rate = time.monotonic(), 0.0
        self._interruption = Interruption()

    def run(self, length: Schedule | TimeLimit, show: bool, title: str = "training") -> None:
        pacer = None
        # A resumed run keeps its saved step count, whatever the time.
        if self.schedule is None and isinstance(length, Schedule):
            self._fix_schedule(length)
        elif self.schedule is None and isinstance(length, TimeLimit) and self.ranks.leads:
            left = TimeLimit(length.start, length.seconds - (time.monotonic() - self._start))
            splits = self.job.training, self.job.validation
            trained, scored = (split.sizes.prod(1).sum() for split in splits)
            pacer = Pacer(left, self.job.recipe, self._time_scoring, trained / scored)
        stream = self._batches()
        with ExitStack() as stack:
            if self._record is not None:
                stack.callback(self._record.close)
            bars = stack.enter_context(progress_bars(show and self.ranks.leads))
            task = bars.add_task(title, total=None, note="")
            while not self._is_last() or self._owes_validation():
                # A validation or mining may be cut short, as a checkpoint comes just before.
                with self._interruption.held_back():
                    self._step_until_due(stream, pacer, bars, task)
                if self._owes_validation():
                    self._validate(bars)
                if self._owes_mining():
                    self._mine(bars)
                    stream = self._batches()

    def result(self) -> TrainingResult:
        assert self.best is not None
        return TrainingResult(self.folder / WEIGHTS_FILE, self.best, self.done, self.ranks.rank)

    def _batches(self) -> Iterator[Batch]:
        stream = self.job.batches(self.done, false_alarms=self._false_alarms)
        while not self._is_plain():
            yield next(stream)
        del stream  # Ends its workers.
        yield from self.job.batches(self.done, plain=True, false_alarms=self._false_alarms)

    def _step_until_due(
        self, stream: Iterator[Batch], pacer: Pacer | None, bars: Progress, task: TaskID
    ) -> None:
        stops = False
        while not (stops or self._is_last() or self._owes_validation() or self._owes_mining()):
            start, batch = time.monotonic(), next(stream)
            self._rate = learning_rate(self.done, self.schedule, self.job.recipe)
            random = np.random.default_rng([self.job.seed, self.done, self.ranks.rank])
            torch.manual_seed(int(random.integers(2**32)))
            self._unlogged.append(losses := self.stepper.step(*batch, self._rate))
            self.done, self._is_scored = self.done + 1, False
            stops = self._after_step(time.monotonic() - start, pacer, bars)
            note = "skipped" if losses is None else f"loss {sum(losses.values()):.2f}"
            total = self.schedule.steps if self.schedule else None
            bars.update(task, completed=self.done, total=total, note=note)

    def _after_step(self, seconds: float, pacer: Pacer | None, bars: Progress) -> bool:
        """Returns whether any rank was told to stop."""
        stops = any(self.ranks.gather(self._interruption.received))
        schedule = self.ranks.from_leader(
            lambda: pacer.after_step(self.done, seconds, self.schedule) if pacer else self.schedule
        )
        is_changed = schedule != self.schedule
        if schedule is not None and is_changed:
            self._fix_schedule(schedule)
        is_last = self._is_last()
        if is_last or self._validates() or self.done % LOG_EVERY == 0:
            self._log()
        if is_last and not self._validates() and self._record is not None:
            self._record.plot()
        is_due = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if stops or is_changed or is_last or is_due or self._validates() or self._owes_mining():
            self._save_checkpoint()
        if stops:
            bars.console.print(
                f"saved at step {self.done}, as {self.folder / CHECKPOINT_FILE}; to go on, "
                "add --resume, and the run's folder as --out",
                soft_wrap=True,
            )
            self.ranks.gather(None)  # Once a rank ends, torchrun ends the others.
            self._interruption.received = self._interruption.received or signal.SIGINT
        return stops

    def _is_last(self) -> bool:
        return self.schedule is not None and self.done >= self.schedule.steps

    def _owes_validation(self) -> bool:
        return self._validates() and not self._is_scored

    def _mining_rounds_due(self) -> int:
        if self.schedule is None:
            return 0
        return self.schedule.mining_rounds_due(self.done, self.job.recipe.mining_rounds)

    def _owes_mining(self) -> bool:
        return self._mined < self._mining_rounds_due()

    def _validates(self) -> bool:
        return self.schedule is not None and self.schedule.validates_after(self.done)

    def _is_plain(self) -> bool:
        share = self.job.recipe.plain_share
        return self.schedule is not None and self.done >= (1 - share) * self.schedule.steps

    def _fix_schedule(self, schedule: Schedule) -> None:
        self.schedule = schedule
        if self._record is not None:
            self._record.save_settings(self.settings | {"steps": schedule.steps})

    def _log(self) -> None:
        taken = [losses for losses in self._unlogged if losses is not None]
        seconds = time.monotonic() - self._start
        row: Row = {"step": self.done, "seconds": seconds, "learning_rate": self._rate}
        for name in taken[0] if taken else ():
            row[f"loss_{name}"] = statistics.fmean(losses[name] for losses in taken)
        row["skipped"], self._unlogged = len(self._unlogged) - len(taken), []
        if self._record is not None:
            self._record.log(row)

    def _detector(self) -> Detector:
        # It is used once, which would not repay capturing a graph.
        classes = self.job.training.classes
        return Detector(self.stepper.average, classes, self.job.inference, cuda_graph=False)

    def _time_scoring(self) -> float:
        return estimate_scoring_seconds(self._detector(), self.job.validation) / self.ranks.count

    def _mine(self, bars: Progress) -> None:
        self._false_alarms = mine_false_alarms(
            self._detector(), self.job.training, self._false_alarms, bars, self.ranks
        )
        self._mined = self._mining_rounds_due()
        self._save_checkpoint()

    def _validate(self, bars: Progress) -> None:
        split = self.job.validation
        found = find_in_split(self._detector(), split, bars, self.ranks)
        scores = self.ranks.from_leader(lambda: score(split, found))
        earlier = self.best.ap if self.best and self.best.protocol == scores.protocol else 0
        if is_best := scores.ap >= earlier:
            self.best = scores
        self._is_scored = True
        if self._record is not None:
            if is_best:
                threshold = self.job.recipe.threshold
                if threshold is None:
                    threshold = round(scores.threshold, 3)
                tuned = self.job.inference.replace(threshold=threshold)
                seen = self.job.division.trained_on if self.job.division else ()
                save_weights(
                    self.folder / WEIGHTS_FILE,
                    self.stepper.average,
                    split.classes,
                    tuned,
                    seen,
                    self.job.also_trained_on,
                )
            bars.console.print(f"step {self.done}: AP {scores.ap:.3f}, AP50 {scores.ap50:.3f}")
            self._record.amend({"ap": scores.ap, "ap50": scores.ap50 or 0.0})
            self._record.plot()
            self._save_checkpoint()
        self.ranks.gather(None)  # So that any rank may read the weights once the run returns.

    def _read_checkpoint(self) -> tuple[dict[str, Tensor], Checkpoint] | None:
        path = self.folder / CHECKPOINT_FILE
        if not path.exists():
            return None
        tensors, saved = read_tensors(path, Checkpoint)
        check_same_settings(path, saved.settings, self.settings)
        return tensors, saved

    def _save_checkpoint(self) -> None:
        if self._record is not None:
            header = Checkpoint(
                settings=self.settings,
                schedule=self.schedule,
                done=self.done,
                best=self.best,
                log=self._record.rows,
                unlogged=tuple(self._unlogged),
                mined=self._mined,
            )
            tensors = self.stepper.state()
            if self._mined:
                for name, array in self._false_alarms._asdict().items():
                    tensors[ALARMS_PREFIX + name] = torch.from_numpy(array)
            write_tensors(self.folder / CHECKPOINT_FILE, tensors, header)
            self._saved_at = time.monotonic()
