"""The training loop."""

import signal
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress, TaskID
from torch import Tensor

from uavkernels.data.dataset import Marks
from uavkernels.errors import DataWarning
from uavkernels.experiments.run_file import StopReason
from uavkernels.interruption import Interruption
from uavkernels.metrics.scores import Scores, score
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.tensor_file import read_tensors, under, write_tensors
from uavkernels.models.training.best import BestWeights
from uavkernels.models.training.callbacks import Callback, Callbacks, TrainingState
from uavkernels.models.training.checkpoint import Checkpoint, check_same_settings
from uavkernels.models.training.evaluation import estimate_scoring_seconds, find_in_split
from uavkernels.models.training.finetuning.baseline import Baseline
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.freezing import freeze_parameters, freeze_statistics, frozen_names
from uavkernels.models.training.job import Job
from uavkernels.models.training.loading import Batch
from uavkernels.models.training.mining import NO_ALARMS, mine_false_alarms
from uavkernels.models.training.provenance import Provenance
from uavkernels.models.training.record import Row, RunRecord
from uavkernels.models.training.schedule import (
    Pacer,
    Replay,
    Schedule,
    TimeLimit,
    is_out_of_patience,
)
from uavkernels.models.training.stepper import Stepper
from uavkernels.models.training.timetable import Timetable
from uavkernels.models.weights import WEIGHTS_FILE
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
    start_scores: Scores | None = None  # Of the starting weights, where they were scored.
    stopped_by: StopReason | None = None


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
        *,
        callbacks: Sequence[Callback] = (),
        baseline: Baseline | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self.job, self.folder, self.settings, self.ranks = job, folder, settings, job.ranks
        self._callbacks = Callbacks(callbacks, job.ranks)
        self._baseline, self._provenance = baseline, provenance
        frozen = frozen_names(model, job.recipe.freeze)
        freeze_parameters(model, frozen)  # The ranks must know of them before they join.
        self.stepper = Stepper(model.to(job.device), job.recipe, job.ranks)
        freeze_statistics(model, frozen)

        self._timetable = Timetable(job.recipe, job.ranks)
        self.done, self.best = 0, BestWeights(job, folder)
        self._unlogged: list[dict[str, float] | None] = []
        self._mined, self._false_alarms = 0, NO_ALARMS
        checkpoint = self.ranks.from_leader(self._read_checkpoint)
        log = self._restore(*checkpoint) if checkpoint else []
        self._aps = [row["ap"] for row in log if "ap" in row and row["step"] > 0]
        self._is_told_to_stop = False
        # A checkpoint is saved before each validation, so the run may have stopped in that.
        self._is_scored = not log or log[-1]["step"] != self.done or "ap" in log[-1]
        self._record = RunRecord(folder, log, tensorboard) if self.ranks.leads else None
        if job.division is not None and self.ranks.leads:
            job.division.save(folder)
        self._start = time.monotonic() - (log[-1]["seconds"] if log else 0)
        self._saved_at, self._rate = time.monotonic(), 0.0
        self._interruption = Interruption()

    def run(
        self, length: Schedule | TimeLimit | Replay, show: bool, title: str = "training"
    ) -> None:
        self._timetable.begin(length, self._pacer)
        self._save_run_file()
        stream = self._batches()
        with ExitStack() as stack:
            if self._record is not None:
                stack.callback(self._record.close)
            bars = stack.enter_context(progress_bars(show and self.ranks.leads))
            if self._baseline and self.done == 0 and self.best.start is None:
                self._score_start(self._baseline, bars)
            task = bars.add_task(title, total=None, note="")
            while not self._is_over() or self._owes_validation():
                # A validation or mining may be cut short, as a checkpoint comes just before.
                with self._interruption.held_back():
                    self._step_until_due(stream, bars, task)
                if self._owes_validation():
                    self._validate(bars)
                if self._owes_mining() and not self._is_over():
                    self._mine(bars)
                    stream = self._batches()
        if self._stopped_by():
            self._save_run_file()
        if self.ranks.leads and (setback := self.best.setback()):
            warnings.warn(setback, DataWarning, stacklevel=3)

    def result(self) -> TrainingResult:
        scores, start = self.best.scores, self.best.start
        assert scores is not None
        return TrainingResult(
            self.folder / WEIGHTS_FILE,
            scores,
            self.done,
            self.ranks.rank,
            start.scores if start else None,
            self._stopped_by(),
        )

    def _pacer(self, limit: TimeLimit) -> Pacer:
        left = TimeLimit(limit.start, limit.seconds - (time.monotonic() - self._start))
        splits = self.job.training, self.job.validation
        trained, scored = (split.sizes.prod(1).sum() for split in splits)
        return Pacer(left, self.job.recipe, self._time_scoring, trained / scored)

    def _batches(self) -> Iterator[Batch]:
        stream = self.job.batches(self.done, false_alarms=self._false_alarms)
        while not self._timetable.is_plain(self.done):
            yield next(stream)
        del stream  # Ends its workers.
        yield from self.job.batches(self.done, plain=True, false_alarms=self._false_alarms)

    def _step_until_due(self, stream: Iterator[Batch], bars: Progress, task: TaskID) -> None:
        stops = False
        while not (stops or self._is_over() or self._owes_validation() or self._owes_mining()):
            start, batch = time.monotonic(), next(stream)
            self._rate = self._timetable.learning_rate(self.done)
            random = np.random.default_rng([self.job.seed, self.done, self.ranks.rank])
            torch.manual_seed(int(random.integers(2**32)))
            self._unlogged.append(losses := self.stepper.step(*batch, self._rate))
            self.done, self._is_scored = self.done + 1, False
            stops = self._after_step(time.monotonic() - start, losses, bars)
            note = "skipped" if losses is None else f"loss {sum(losses.values()):.2f}"
            bars.update(task, completed=self.done, total=self._timetable.steps, note=note)

    def _after_step(self, seconds: float, losses: dict[str, float] | None, bars: Progress) -> bool:
        """Returns whether any rank got a signal to stop."""
        stops = any(self.ranks.gather(self._interruption.received))
        if is_replanned := self._timetable.replan(self.done, seconds):
            self._save_run_file()
        self._call_back(losses and dict(losses), None)
        is_last, validates = self._timetable.is_last(self.done), self._validates()
        if is_last or validates or self.done % LOG_EVERY == 0:
            self._log()
        if is_last and not validates and self._record is not None:
            self._record.plot()
        breaks_off = stops or self._callbacks.failure is not None
        is_due = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if breaks_off or is_replanned or is_last or is_due or validates or self._owes_mining():
            self._save_checkpoint()
        if breaks_off:
            self._break_off(bars)
            self._interruption.received = self._interruption.received or signal.SIGINT
        return stops

    def _call_back(self, losses: dict[str, float] | None, scores: Scores | None) -> None:
        steps, model = self._timetable.steps, self.stepper.average
        state = TrainingState(self.done, steps, self._rate, losses, scores, model, self.folder)
        self._is_told_to_stop |= self._callbacks.call(state)

    def _break_off(self, bars: Progress) -> None:
        """Say how to go on from the checkpoint, and pass on a callback's exception, if any."""
        bars.console.print(
            f"saved at step {self.done}, as {self.folder / CHECKPOINT_FILE}; to go on, "
            "add --resume, and the run's folder as --out",
            soft_wrap=True,
        )
        self.ranks.gather(None)  # Once a rank ends, torchrun ends the others.
        if self._callbacks.failure is not None:
            raise self._callbacks.failure

    def _is_over(self) -> bool:
        return self._timetable.is_last(self.done) or self._stopped_by() is not None

    def _stopped_by(self) -> StopReason | None:
        """Return what ends the run before its last step, if anything does."""
        if self._timetable.is_last(self.done):
            return None
        if is_out_of_patience(self._aps, self.job.recipe.patience):
            return "patience"
        return "callback" if self._is_told_to_stop else None

    def _owes_validation(self) -> bool:
        return self._validates() and not self._is_scored

    def _owes_mining(self) -> bool:
        return self._mined < self._timetable.mining_rounds_due(self.done)

    def _validates(self) -> bool:
        return self._timetable.validates_after(self.done) or self._is_told_to_stop

    def _save_run_file(self) -> None:
        if self._record is None:
            return
        content = self.settings | {"steps": self._timetable.steps}
        if self._provenance is not None:
            stopped_by = self._stopped_by()
            stopped_at = self.done if stopped_by else None
            content = self._provenance.complete(
                content, pacing=self._timetable.pacing, stopped_by=stopped_by, stopped_at=stopped_at
            )
        self._record.save_settings(content)

    def _log(self) -> None:
        taken = [losses for losses in self._unlogged if losses is not None]
        seconds = time.monotonic() - self._start
        row: Row = {"step": self.done, "seconds": seconds, "learning_rate": self._rate}
        for name in taken[0] if taken else ():
            row[f"loss_{name}"] = statistics.fmean(losses[name] for losses in taken)
        row["skipped"], self._unlogged = len(self._unlogged) - len(taken), []
        if self._record is not None:
            self._record.log(row)

    def _detector(self, baseline: Baseline | None = None) -> Detector:
        """Return one of the averaged weights, or of a baseline's."""
        self.stepper.free_memory()
        model = baseline.network if baseline else self.stepper.average
        inference = baseline.inference if baseline else self.job.inference
        # It is used once, which would not repay capturing a graph.
        return Detector(model, self.job.training.classes, inference, cuda_graph=False)

    def _time_scoring(self) -> float:
        return estimate_scoring_seconds(self._detector(), self.job.validation) / self.ranks.count

    def _mine(self, bars: Progress) -> None:
        self._false_alarms = mine_false_alarms(
            self._detector(), self.job.training, self._false_alarms, bars, self.ranks
        )
        self._mined = self._timetable.mining_rounds_due(self.done)
        self._save_checkpoint()

    def _score(self, detector: Detector, bars: Progress) -> Scores:
        split = self.job.validation
        found = find_in_split(detector, split, bars, self.ranks)
        return self.ranks.from_leader(lambda: score(split, found))

    def _score_start(self, baseline: Baseline, bars: Progress) -> None:
        scores = self._score(self._detector(baseline), bars)
        self._save_checkpoint()  # Weights without a checkpoint would keep a resume out.
        self.best.offer_start(baseline, scores)
        if self._record is not None:
            self._record.log({"step": 0, "seconds": time.monotonic() - self._start})
        self._report("the starting weights", scores, bars)

    def _validate(self, bars: Progress) -> None:
        scores = self._score(self._detector(), bars)
        self.best.offer(self.stepper.average, scores)
        self._is_scored = True
        self._aps.append(scores.ap)
        self._report(f"step {self.done}", scores, bars)
        self._call_back(None, scores)
        if self._callbacks.failure is not None:
            self._break_off(bars)

    def _report(self, title: str, scores: Scores, bars: Progress) -> None:
        """Add scores to the log's last row, and save."""
        if self._record is not None:
            bars.console.print(f"{title}: AP {scores.ap:.3f}, AP50 {scores.ap50:.3f}")
            self._record.amend({"ap": scores.ap, "ap50": scores.ap50 or 0.0})
            if self.done > 0:
                self._record.plot()
            self._save_checkpoint()
        self.ranks.gather(None)  # So that any rank may read the weights once the run returns.

    def _restore(self, tensors: dict[str, Tensor], saved: Checkpoint) -> list[Row]:
        """Take up a checkpoint's state, and return its log."""
        self.stepper.restore(tensors)
        self._timetable.schedule, self._timetable.pacing = saved.schedule, saved.pacing
        self.done = saved.done
        self.best.trained, self.best.start = saved.best, saved.start
        self._unlogged = list(saved.unlogged)
        if saved.mined:
            stored = under(ALARMS_PREFIX, tensors)
            self._false_alarms = Marks(*(stored[name].numpy() for name in Marks._fields))
            self._mined = saved.mined
        if self._provenance is not None:
            self._provenance.record = self._provenance.record.replace(weights=saved.start_checksum)
        return saved.log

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
                schedule=self._timetable.schedule,
                done=self.done,
                best=self.best.trained,
                log=self._record.rows,
                unlogged=tuple(self._unlogged),
                mined=self._mined,
                pacing=self._timetable.pacing,
                start=self.best.start,
                start_checksum=self._provenance.record.weights if self._provenance else None,
            )
            tensors = self.stepper.state()
            if self._mined:
                for name, array in self._false_alarms._asdict().items():
                    tensors[ALARMS_PREFIX + name] = torch.from_numpy(array)
            write_tensors(self.folder / CHECKPOINT_FILE, tensors, header)
            self._saved_at = time.monotonic()
