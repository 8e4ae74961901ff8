"""The three stages of a search. Each goes on from what the folder holds."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from torch import Tensor

from uavkernels.errors import DataWarning, InputError
from uavkernels.metrics.scores import Scores
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.tensor_file import read_tensors, under
from uavkernels.models.training.checkpoint import Checkpoint
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop, TrainingResult
from uavkernels.models.training.ranks import Ranks
from uavkernels.models.training.schedule import Schedule
from uavkernels.progress import progress_bars
from uavkernels.search.budget import NOTHING_FITS, Budget
from uavkernels.search.evolution import Candidate, propose, ranked
from uavkernels.search.fitness import Scorer, thinned
from uavkernels.search.report import write_report
from uavkernels.search.settings import SearchSettings, supernet_settings
from uavkernels.search.state import SearchState
from uavkernels.search.supernet import Supernet

SUPERNET_FOLDER = "supernet"
FINETUNE_RATE_SHARE = 0.5


def finetuning_job(job: Job) -> Job:
    recipe = job.recipe.replace(learning_rate=FINETUNE_RATE_SHARE * job.recipe.learning_rate)
    # Another seed, or it would replay the supernet's augmentation.
    return replace(job, recipe=recipe, seed=job.seed + 1)


@dataclass
class Stages:
    supernet: Supernet
    job: Job  # The user's train and val splits.
    held: Job  # Train, divided into what the supernet sees and what gives the fitness.
    settings: SearchSettings
    state: SearchState
    folder: Path
    ranks: Ranks
    show: bool

    def train_supernet(self) -> None:
        loop = TrainingLoop(
            self.supernet,
            self.held,
            self.folder / SUPERNET_FOLDER,
            supernet_settings(self.state.settings),
        )
        loop.run(Schedule(self.state.plan.supernet_steps, validations=0), self.show, "supernet")

    def load_supernet(self) -> None:
        self.supernet.load_state_dict(self.ranks.from_leader(self._averaged_weights))

    def _averaged_weights(self) -> dict[str, Tensor]:
        path = self.folder / SUPERNET_FOLDER / CHECKPOINT_FILE
        if path.exists():
            tensors, checkpoint = read_tensors(path, Checkpoint)
            if checkpoint.schedule and checkpoint.done == checkpoint.schedule.steps:
                return under("average.", tensors)
        raise InputError(f"{self.folder} holds no trained supernet; run the supernet stage first")

    def evolve(self) -> None:
        plan = self.state.plan
        fitness = replace(self.held, validation=thinned(self.held.validation, plan.fitness_images))
        scorer = Scorer(self.supernet, fitness, self.settings.calibration_inputs)
        with progress_bars(self.show) as bars:
            images = len(fitness.validation)
            task = bars.add_task("evolution", total=(plan.generations + 1) * images, note="")
            for generation in range(self.state.generations_scored, plan.generations + 1):
                bars.update(task, completed=generation * images, note=f"generation {generation}")
                latencies = self.ranks.from_leader(self._propose)
                scores = self.ranks.share(
                    lambda share: scorer.score(share, lambda: bars.advance(task)), list(latencies)
                )
                self._record(generation, latencies, scores)
                best = ranked(self.state.candidates)[0]
                bars.console.print(
                    f"generation {generation}: best {best.architecture}, AP {best.ap:.3f}"
                )

    def _propose(self) -> dict[Architecture, float]:
        """The next generation, with its latencies. They are timed while the other ranks wait."""
        state, settings = self.state, self.settings
        budget = Budget(self.supernet, settings, self.job.recipe.size)
        parents = max(1, settings.parents * state.plan.population // settings.population)
        random = Random(f"{self.job.seed} {state.generations_scored}")
        architectures = propose(
            self.supernet.space,
            state.candidates,
            state.plan.population,
            parents,
            budget.fits,
            random,
        )
        if not architectures and not state.candidates:
            raise InputError(NOTHING_FITS)
        return {architecture: budget.latency_ms(architecture) for architecture in architectures}

    def _record(
        self, generation: int, latencies: dict[Architecture, float], scores: Sequence[Scores]
    ) -> None:
        scored = [
            Candidate(
                generation=generation,
                architecture=architecture,
                parameters=self.supernet.count_parameters(architecture),
                ap=score.ap,
                ap50=score.ap50 or 0.0,
                latency_ms=round(latency, 2),
            )
            for (architecture, latency), score in zip(latencies.items(), scores, strict=True)
        ]
        self.state = self.state.replace(
            generations_scored=generation + 1, candidates=(*self.state.candidates, *scored)
        )
        if self.ranks.leads:
            write_report(self.folder, self.state.candidates)
            self.state.save(self.folder)

    def finetune(self) -> TrainingResult:
        """On all the training images. Only here is the val split scored."""
        if not self.state.is_evolved:
            raise InputError(f"{self.folder} holds no winner yet; run the evolve stage first")
        winner = ranked(self.state.candidates)[0].architecture
        if len(self.state.candidates) > 1 and len({c.ap for c in self.state.candidates}) == 1:
            message = (
                "all candidates scored the same, so the smallest wins; train the supernet longer"
            )
            warnings.warn(message, DataWarning, stacklevel=3)
        job = finetuning_job(self.job)
        settings = self.state.settings | {"architecture": str(winner)}
        loop = TrainingLoop(self.supernet.extract(winner), job, self.folder, settings)
        timed = self.state.settings["minutes"] is not None
        validations = 1 if timed else min(job.recipe.validations, self.settings.finetune_epochs)
        loop.run(Schedule(self.state.plan.finetune_steps, validations), self.show, "fine-tuning")
        return loop.result()
