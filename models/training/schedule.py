"""How long a run is, when it validates, and its learning rate at each step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from uavkernels.experiments.run_file import Replanning
from uavkernels.models.training.recipe import Recipe

CALIBRATION_SHARE = 0.1  # Of a time limit, spent on steps before their total is fixed.
VALIDATION_SHARE = 0.05
SAFETY_SHARE = 0.03
PACE_STEPS = 100
# The first steps compile kernels and fill caches, which may take far longer than any later one.
WARM_UP_STEPS, FEWEST_TIMED_STEPS, MOST_TIMED_STEPS = 2, 5, 2000
PACE_GROUPS = 9


@dataclass(frozen=True)
class Schedule:
    steps: int
    validations: int

    def validates_after(self, done: int) -> bool:
        """Return True at evenly spaced steps, the last among them."""
        return done * self.validations // self.steps > (done - 1) * self.validations // self.steps

    def mining_rounds_due(self, done: int, rounds: int) -> int:
        """Return how many of the evenly spaced rounds come before a step. None comes at the end."""
        return min(rounds, done * (rounds + 1) // self.steps) if done < self.steps else 0


@dataclass(frozen=True)
class TimeLimit:
    start: float  # By time.monotonic().
    seconds: float

    def left(self) -> float:
        """Return the seconds until the limit, which are negative once it has passed."""
        return self.start + self.seconds - time.monotonic()


@dataclass(frozen=True)
class Replay:
    """The length of a run that had a time limit, to be set again at the same steps."""

    pacing: tuple[Replanning, ...]


def planned_schedule(pacing: Sequence[Replanning], done: int) -> Schedule | None:
    """Return the schedule that was last set by this step, if any was."""
    due = [own for own in pacing if own.after_step <= done]
    return Schedule(due[-1].steps, due[-1].validations) if due else None


def is_out_of_patience(aps: Sequence[float], patience: int) -> bool:
    """Return whether the last `patience` validations have all failed to beat an earlier one.

    A model that has yet to find anything is still warming up, so it is not stopped.
    """
    if not patience or not any(aps):
        return False
    return len(aps) - 1 - aps.index(max(aps)) >= patience


def has_a_pace(step_seconds: Sequence[float], wanted_seconds: float, limit: TimeLimit) -> bool:
    """Return whether enough steps after the warm-up have been timed, or no more can be afforded."""
    timed = step_seconds[WARM_UP_STEPS:]
    if len(timed) >= FEWEST_TIMED_STEPS:
        is_long_enough = sum(timed) - max(timed) >= min(wanted_seconds, limit.left() / 2)
        return is_long_enough or len(timed) >= MOST_TIMED_STEPS
    return len(step_seconds) >= 2 and limit.left() < FEWEST_TIMED_STEPS * min(step_seconds)


def usual_pace(step_seconds: Sequence[float]) -> float:
    """Return the seconds that a step takes, leaving out the warm-up and rare stalls.

    It is the median of several groups' means, so slow steps that come regularly do count.
    """
    warm_up = min(max(WARM_UP_STEPS, len(step_seconds) // 4), len(step_seconds) - 1)
    timed = step_seconds[warm_up:]
    groups = np.array_split(timed, min(PACE_GROUPS, len(timed)))
    return float(np.median([group.mean() for group in groups]))


class Pacer:
    """Turns a time limit into a count of steps, and cuts that if the machine slows.

    `mining_cost` is how many times as long as a validation a round of mining takes.
    """

    def __init__(
        self,
        limit: TimeLimit,
        recipe: Recipe,
        time_scoring: Callable[[], float],
        mining_cost: float = 0.0,
    ) -> None:
        self._mining_cost = mining_cost
        self.limit, self.recipe, self._time_scoring = limit, recipe, time_scoring
        self._step_seconds: list[float] = []
        self._scoring_seconds = 0.0

    def after_step(self, done: int, seconds: float, schedule: Schedule | None) -> Schedule | None:
        """Return the schedule from now on, or None while the steps are still being timed."""
        self._step_seconds.append(seconds)
        timed = len(self._step_seconds)
        wanted = CALIBRATION_SHARE * self.limit.seconds
        if schedule is None and has_a_pace(self._step_seconds, wanted, self.limit):
            self._scoring_seconds = self._time_scoring()
            left = self._seconds_left(self.recipe.mining_rounds)
            fitted = fit_schedule(self._step_seconds, self._scoring_seconds, left, self.recipe)
            return Schedule(done - timed + fitted.steps, fitted.validations)
        if schedule is None or done % PACE_STEPS:
            return schedule
        pace = usual_pace(self._step_seconds[-2 * PACE_STEPS :])
        rounds = self.recipe.mining_rounds
        left = self._seconds_left(rounds - schedule.mining_rounds_due(done, rounds))
        return trim_schedule(schedule, done, pace, self._scoring_seconds, left)

    def _seconds_left(self, mining_rounds: int) -> float:
        return self.limit.left() - mining_rounds * self._mining_cost * self._scoring_seconds


def fit_schedule(
    step_seconds: Sequence[float], validation_seconds: float, seconds_left: float, recipe: Recipe
) -> Schedule:
    """Return the schedule that ends on time, from the steps taken so far."""
    affordable = int(VALIDATION_SHARE * seconds_left / validation_seconds)
    validations = max(1, min(recipe.validations, affordable))
    for_steps = (1 - SAFETY_SHARE) * seconds_left - validations * validation_seconds
    pace = usual_pace(step_seconds)
    return Schedule(len(step_seconds) + max(1, int(for_steps / pace)), validations)


def trim_schedule(
    schedule: Schedule, done: int, pace: float, validation_seconds: float, seconds_left: float
) -> Schedule:
    """Return fewer steps if the machine has slowed so much that the run would end late."""
    validations_left = schedule.validations - done * schedule.validations // schedule.steps
    affordable = int((seconds_left - validations_left * validation_seconds) / pace)
    # Half of what was left is always kept, so that the learning rate never drops at a stroke.
    left = max(affordable, (schedule.steps - done + 1) // 2)
    return Schedule(min(schedule.steps, done + left), schedule.validations)


def learning_rate(done: int, schedule: Schedule | None, recipe: Recipe) -> float:
    """Return the rate: a linear warm-up of at most a fifth of the run, a plateau, then a decay."""
    warmup, decay = recipe.warmup_steps, 1.0
    if schedule is not None:
        warmup = min(warmup, schedule.steps // 5)
        decay = (schedule.steps - done) / max(1, recipe.decay_share * schedule.steps)
    return recipe.learning_rate * min(1, (done + 1) / max(1, warmup), decay)
