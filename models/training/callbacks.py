"""Lets a user's code watch a run, and stop it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uavkernels.metrics.scores import Scores
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.training.ranks import Ranks


@dataclass
class TrainingState:
    """Tells a callback where the run stands.

    Attributes:
        step: The number of steps taken, with those before a resume.
        steps: The planned number, or None while a run by minutes is still timing its steps.
        learning_rate: That of the last step.
        losses: This step's losses by name. It is None after a skipped step or a validation.
        scores: This validation's scores. It is None after a step.
        model: The average of the weights, in evaluation mode. Copy it before you change it.
        folder: The run's folder.
        is_stopping: Whether `stop` has been called.
    """

    step: int
    steps: int | None
    learning_rate: float
    losses: dict[str, float] | None
    scores: Scores | None
    model: DetectionModel = field(repr=False)
    folder: Path
    is_stopping: bool = False

    def stop(self) -> None:
        """End the run at this step. It is validated and saved, and can be resumed."""
        self.is_stopping = True


class Callback:
    """Watches a run. Derive from it, and give `train` an instance among its `callbacks`.

    Only the first rank calls it. If it raises an exception, the run is saved before that is passed
    on, so a resume loses no step.
    """

    def on_step(self, state: TrainingState) -> None:
        """Is called after each step.

        Args:
            state: Where the run stands, with the step's `losses`.
        """

    def on_validation(self, state: TrainingState) -> None:
        """Is called after each validation of trained weights, once the best ones are saved.

        Args:
            state: Where the run stands, with the validation's `scores`.
        """


@dataclass(frozen=True)
class StopAt(Callback):
    """Stands in for the callback that stopped the run which is being repeated."""

    step: int

    def on_step(self, state: TrainingState) -> None:
        if state.step == self.step:
            state.stop()


class Callbacks:
    """Calls the leader's callbacks, and lets every rank know what came of it."""

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._callbacks, self._ranks = callbacks, ranks
        self._has_any = ranks.from_leader(lambda: bool(callbacks))
        self.failure: BaseException | None = None  # For the loop to raise once it has saved.

    def call(self, state: TrainingState) -> bool:
        """Return whether one of them stops the run."""
        if not self._has_any:
            return False
        stops, failure = self._ranks.from_leader(lambda: self._call_each(state))
        if failure is not None and not self._ranks.leads:
            self.failure = RuntimeError(f"a callback on the first rank raised {failure}")
        return stops

    def _call_each(self, state: TrainingState) -> tuple[bool, str | None]:
        try:
            for callback in self._callbacks:
                if state.scores is None:
                    callback.on_step(state)
                else:
                    callback.on_validation(state)
        except (Exception, SystemExit) as error:
            self.failure = error
            return False, repr(error)  # The exception itself may not pickle.
        return state.is_stopping, None
