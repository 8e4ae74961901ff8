"""What is due at each step of a run, whose length may become known only as it goes."""

from collections.abc import Callable

from uavkernels.experiments.run_file import Replanning
from uavkernels.models.training.ranks import Ranks
from uavkernels.models.training.recipe import Recipe
from uavkernels.models.training.schedule import (
    Pacer,
    Replay,
    Schedule,
    TimeLimit,
    learning_rate,
    planned_schedule,
)


class Timetable:
    """Answers for the step count `done`. All ranks get the leader's answers.

    Attributes:
        schedule: The run's length, or None while its first steps are being timed.
        pacing: Each length that a time limit has set, so that the run can be repeated.
    """

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._recipe, self._ranks = recipe, ranks
        self.schedule: Schedule | None = None
        self.pacing: tuple[Replanning, ...] = ()
        self._pacer: Pacer | None = None

    @property
    def steps(self) -> int | None:
        return self.schedule.steps if self.schedule else None

    def begin(
        self, length: Schedule | TimeLimit | Replay, make_pacer: Callable[[TimeLimit], Pacer]
    ) -> None:
        """Set the run's length, or the way to find it."""
        if self.schedule is not None or self.pacing:
            return  # A resumed run keeps its saved step count, whatever the time.
        if isinstance(length, Schedule):
            self.schedule = length
        elif isinstance(length, Replay):
            self.pacing = length.pacing
        elif self._ranks.leads:
            self._pacer = make_pacer(length)

    def replan(self, done: int, seconds: float) -> bool:
        """Take up any new length from the pacer or the repeated run, and say if there was one."""
        pacer, planned = self._pacer, planned_schedule(self.pacing, done)
        schedule = self._ranks.from_leader(
            lambda: pacer.after_step(done, seconds, self.schedule) if pacer else planned
        )
        if schedule is None or schedule == self.schedule:
            return False
        if schedule != planned:
            self.pacing += (Replanning(done, schedule.steps, schedule.validations),)
        self.schedule = schedule
        return True

    def learning_rate(self, done: int) -> float:
        return learning_rate(done, self.schedule, self._recipe)

    def is_last(self, done: int) -> bool:
        return self.steps is not None and done >= self.steps

    def is_plain(self, done: int) -> bool:
        """Return whether the run has reached its last part, which has no mosaics or zoom."""
        return self.steps is not None and done >= (1 - self._recipe.plain_share) * self.steps

    def validates_after(self, done: int) -> bool:
        return self.schedule is not None and self.schedule.validates_after(done)

    def mining_rounds_due(self, done: int) -> int:
        if self.schedule is None:
            return 0
        return self.schedule.mining_rounds_due(done, self._recipe.mining_rounds)
