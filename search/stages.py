"""The three stages of a search. Each goes on from what the folder holds."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random

from torch import Tensor

from uavkernels.errors import DataWarning, InputError
from uavkernels.metrics.scores import Scores
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.tensor_file import read_tensors, under
from uavkernels.models.training.best import save_scored
from uavkernels.models.training.checkpoint import Checkpoint
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop, TrainingResult
from uavkernels.models.training.ranks import Ranks
from uavkernels.models.training.schedule import Schedule
from uavkernels.progress import progress_bars
from uavkernels.search.budget import NOTHING_FITS, Budget
from uavkernels.search.evolution import Candidate, breed, propose, ranked
from uavkernels.search.extraction import Extractor, scoring_tools
from uavkernels.search.finetuning import finetuning_loop
from uavkernels.search.fitness import Scorer, thinned
from uavkernels.search.front import best_within, front_of, propose_for_front
from uavkernels.search.plan import MOST_FRONT_IMAGES
from uavkernels.search.report import write_front, write_report
from uavkernels.search.settings import SearchSettings, supernet_settings
from uavkernels.search.space import SearchSpace, size_genes
from uavkernels.search.state import FrontModel, SearchState
from uavkernels.search.supernet import Supernet

SUPERNET_FOLDER, FRONT_FOLDER, TEACHER_FOLDER = "supernet", "front", "teacher"


def _landmarks(space: SearchSpace, reference: Architecture) -> list[Architecture]:
    """Return the reference and the smallest, also at the reference's scale, which chance misses."""
    unscaled = space.replace(input_scales=size_genes(reference.sizes).get("input_scales"))
    return list(dict.fromkeys([reference, space.smallest(), unscaled.smallest()]))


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

    @cached_property
    def _tools(self) -> tuple[Extractor, Extractor | Scorer]:
        images = thinned(self.held.validation, self.state.plan.fitness_images)
        return scoring_tools(self.supernet, replace(self.held, validation=images), self.settings)

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self._tools[0], self.settings, self.state.reference_ms)

    def evolve(self) -> None:
        plan, scorer = self.state.plan, self._tools[1]
        with progress_bars(self.show and not self.state.is_evolved) as bars:
            images = len(scorer.job.validation)
            task = bars.add_task("evolution", total=(plan.generations + 1) * images, note="")
            for generation in range(self.state.generations_scored, plan.generations + 1):
                bars.update(task, completed=generation * images, note=f"generation {generation}")
                latencies, reference_ms = self.ranks.from_leader(self._time_next_generation)
                scores = self.ranks.share(
                    lambda share: scorer.score(share, lambda: bars.advance(task)), list(latencies)
                )
                self.state = self.state.replace(reference_ms=reference_ms)
                self._record(generation, latencies, scores)
                best = self.winner()
                bars.console.print(
                    f"generation {generation}: best {best.architecture}, AP {best.ap:.3f} "
                    f"in {best.latency_ms:.1f} ms"
                )
        if self.settings.front and not self.state.front:
            self.state = self.ranks.from_leader(self._save_front)

    def _time_next_generation(self) -> tuple[dict[Architecture, float], float]:
        """Return the latencies, and the reference's. They are timed while the other ranks wait."""
        budget, architectures = self._budget, self._propose()
        if not architectures and not self.state.candidates:
            raise InputError(NOTHING_FITS)
        latencies = {
            architecture: budget.latency_ms(architecture) for architecture in architectures
        }
        return latencies, budget.stopwatch.reference_ms

    def _propose(self) -> list[Architecture]:
        space, budget, history = self.supernet.space, self._budget, self.state.candidates
        population, settings = self.state.plan.population, self.settings
        random = Random(f"{self.job.seed} {self.state.generations_scored}")
        if not settings.front:
            parents = max(1, settings.parents * population // settings.population)
            return propose(space, history, population, parents, budget.fits, random)
        if not history:
            known = list(filter(budget.fits, _landmarks(space, budget.reference)))[:population]
            return known + breed(space, [], known, population - len(known), budget.fits, random)
        reference_ms = budget.stopwatch.reference_ms
        latencies = settings.limit_ms(reference_ms), reference_ms
        return propose_for_front(space, history, population, latencies, budget.fits, random)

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

    def winner(self) -> Candidate:
        """Return the most accurate candidate so far, of those within the limits."""
        if not self.settings.front:
            return ranked(self.state.candidates)[0]
        return self._best_within(self._limit_ms())

    def teacher(self) -> Candidate | None:
        """Return the best candidate at the reference's speed, if the winner is to learn from it."""
        reference_ms = self.state.reference_ms
        if not (self.settings.front and self.settings.distil):
            return None
        assert reference_ms is not None
        best = self._best_within(max(reference_ms, self._limit_ms()))
        return None if best == self.winner() else best

    def _best_within(self, limit_ms: float) -> Candidate:
        """Among many close candidates one scores best by luck, so the reference gets a lead."""
        best, reference = best_within(self.state.candidates, limit_ms), self._budget.reference
        for own in self.state.candidates:
            if own.architecture == reference and own.latency_ms <= limit_ms:
                return own if best.ap - own.ap < self.settings.least_gain else best
        return best

    def _limit_ms(self) -> float:
        assert self.state.reference_ms is not None
        return self.settings.limit_ms(self.state.reference_ms)

    def _save_front(self) -> SearchState:
        """Write each model of the front as weights, with the threshold that suits the val split."""
        extractor, state, front = self._tools[0], self.state, []
        assert state.reference_ms is not None
        split = thinned(self.job.validation, MOST_FRONT_IMAGES)
        for number, candidate in enumerate(front_of(state.candidates), 1):
            (scores,) = extractor.score([candidate.architecture], split=split)
            detector = extractor.detector(candidate.architecture)
            name = f"{FRONT_FOLDER}/{number}.safetensors"
            (self.folder / FRONT_FOLDER).mkdir(exist_ok=True)
            save_scored(self.folder / name, detector.model, self.job, detector.inference, scores)
            fields = candidate.model_dump() | {"val_ap": scores.ap, "val_ap50": scores.ap50 or 0.0}
            front.append(FrontModel.model_validate(fields | {"weights": name}))
        write_front(self.folder, front, state.candidates, state.reference_ms)
        state = state.replace(front=front)
        state.save(self.folder)
        return state

    def finetune(self) -> tuple[TrainingResult, TrainingResult | None]:
        """Return the trained winner, and its teacher if it has one. The two share the steps."""
        if not self.state.is_evolved:
            raise InputError(f"{self.folder} holds no winner yet; run the evolve stage first")
        winner = self.winner()
        if self.settings.front and winner.latency_ms > self._limit_ms():
            message = (
                f"no candidate took at most {self._limit_ms():.1f} ms for a frame, so the fastest "
                f"wins, which takes {winner.latency_ms:.1f} ms"
            )
            warnings.warn(message, DataWarning, stacklevel=3)
        if len(self.state.candidates) > 1 and len({c.ap for c in self.state.candidates}) == 1:
            message = (
                "all candidates scored the same, so the leanest wins; train the supernet longer"
            )
            warnings.warn(message, DataWarning, stacklevel=3)
        steps, teacher = self.state.plan.finetune_steps, self.teacher()
        if teacher is None:
            return self._train(winner, self.folder, steps, "fine-tuning"), None
        steps = math.ceil(steps / 2)
        taught = self._train(teacher, self.folder / TEACHER_FOLDER, steps, "the teacher")
        return self._train(winner, self.folder, steps, "fine-tuning", taught.weights), taught

    def _train(
        self, own: Candidate, folder: Path, steps: int, title: str, teacher: Path | None = None
    ) -> TrainingResult:
        settings, rate = supernet_settings(self.state.settings), self.settings.finetune_rate
        loop = finetuning_loop(
            self._tools[0], own.architecture, self.job, rate, folder, settings, teacher
        )
        timed = self.state.settings["minutes"] is not None
        validations = min(self.job.recipe.validations, self.settings.finetune_epochs)
        loop.run(Schedule(steps, 1 if timed else validations), self.show, title)
        return loop.result()
