"""How long a run is, when it validates, and its learning rate at each step."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from uavkernels.models.training.recipe import Recipe

CALIBRATION_SHARE = 0.1  # Of a time limit, spent on steps before their total is fixed.
VALIDATION_SHARE = 0.05
SAFETY_SHARE = 0.03
PACE_STEPS = 100


@dataclass(frozen=True)
class Schedule:
    steps: int
    validations: int

    def validates_after(self, done: int) -> bool:
        """True at evenly spaced steps, the last among them."""
        return done * self.validations // self.steps > (done - 1) * self.validations // self.steps


@dataclass(frozen=True)
class TimeLimit:
    start: float  # By time.monotonic().
    seconds: float

    def left(self) -> float:
        return self.start + self.seconds - time.monotonic()

    def is_calibrated(self) -> bool:
        return self.left() <= (1 - CALIBRATION_SHARE) * self.seconds


class Pacer:
    """Turns a time limit into a count of steps, and cuts that if the machine slows."""

    def __init__(self, limit: TimeLimit, recipe: Recipe, time_scoring: Callable[[], float]) -> None:
        self.limit, self.recipe, self._time_scoring = limit, recipe, time_scoring
        self._step_seconds: list[float] = []
        self._scoring_seconds = 0.0

    def after_step(self, done: int, seconds: float, schedule: Schedule | None) -> Schedule | None:
        """The schedule from now on."""
        self._step_seconds.append(seconds)
        timed = len(self._step_seconds)
        if schedule is None and timed >= 2 and self.limit.is_calibrated():
            self._scoring_seconds = self._time_scoring()
            fitted = fit_schedule(
                self._step_seconds, self._scoring_seconds, self.limit.left(), self.recipe
            )
            return Schedule(done - timed + fitted.steps, fitted.validations)
        if schedule is None or done % PACE_STEPS:
            return schedule
        pace = statistics.fmean(self._step_seconds[-2 * PACE_STEPS :])
        return trim_schedule(schedule, done, pace, self._scoring_seconds, self.limit.left())


def fit_schedule(
    step_seconds: Sequence[float], validation_seconds: float, seconds_left: float, recipe: Recipe
) -> Schedule:
    """The schedule that ends on time, from the steps taken so far."""
    affordable = int(VALIDATION_SHARE * seconds_left / validation_seconds)
    validations = max(1, min(recipe.validations, affordable))
    for_steps = (1 - SAFETY_SHARE) * seconds_left - validations * validation_seconds
    # The first steps also fill caches, so they say little about the rest.
    pace = statistics.fmean(step_seconds[len(step_seconds) // 4 :])
    return Schedule(len(step_seconds) + max(1, int(for_steps / pace)), validations)


def trim_schedule(
    schedule: Schedule, done: int, pace: float, validation_seconds: float, seconds_left: float
) -> Schedule:
    """Fewer steps if the machine has slowed so much that the run would end late."""
    validations_left = schedule.validations - done * schedule.validations // schedule.steps
    affordable = int((seconds_left - validations_left * validation_seconds) / pace)
    # Half of what was left is always kept, so that the learning rate never drops at a stroke.
    left = max(affordable, (schedule.steps - done + 1) // 2)
    return Schedule(min(schedule.steps, done + left), schedule.validations)


def learning_rate(done: int, schedule: Schedule | None, recipe: Recipe) -> float:
    """A linear warm-up of at most a fifth of the run, a plateau, then a linear decay."""
    warmup, decay = recipe.warmup_steps, 1.0
    if schedule is not None:
        warmup = min(warmup, schedule.steps // 5)
        decay = (schedule.steps - done) / max(1, recipe.decay_share * schedule.steps)
    return recipe.learning_rate * min(1, (done + 1) / max(1, warmup), decay)
