"""Is the search worth running? Prints one JSON object for one way of training the supernet.

    python benchmarks/search_study.py DATA --sampling uniform --out DIR

It compares evolution with random search at equal cost, and gives Kendall's tau between the scores
of candidates with inherited weights and after fine-tuning.
"""

import json
import statistics
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import torch
import typer
from scipy.stats import bootstrap, kendalltau

from uavkernels.allocator import keep_freed_memory
from uavkernels.models.catalog import preset
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop
from uavkernels.models.training.schedule import Schedule
from uavkernels.search.budget import Budget
from uavkernels.search.evolution import Candidate, propose, ranked
from uavkernels.search.fitness import Scorer, hold_out, thinned
from uavkernels.search.settings import search_preset
from uavkernels.search.stages import finetuning_job
from uavkernels.search.supernet import Supernet


def tau_with_interval(inherited, tuned):
    """With a 95% percentile bootstrap interval over the candidates."""

    def tau(a, b):
        return kendalltau(a, b).statistic

    spread = bootstrap(
        (inherited, tuned), tau, paired=True, method="percentile", n_resamples=2000, random_state=0
    )
    return [float(tau(inherited, tuned)), *map(float, spread.confidence_interval)]


def main(
    data: Path,
    out: Path = Path("runs/study"),
    model: str = "autouavformer-nano",
    sampling: str = "uniform",
    supernet_steps: int = 800,
    finetune_steps: int = 40,
    candidates: int = 16,
    population: int = 8,
    generations: int = 3,
    images: int = 64,
):
    if (out / sampling).exists():
        raise typer.BadParameter(f"{out / sampling} holds an earlier study")
    keep_freed_memory()
    config, recipe, space, settings = configure(
        preset(model), {"sampling": sampling}, *search_preset(model)
    )
    job = Job.prepare(data, config, recipe, None, None, 0)
    held = hold_out(job, settings.fitness_share)
    held = replace(held, validation=thinned(held.validation, images))
    torch.manual_seed(0)
    loop = TrainingLoop(
        Supernet(job.config, space, sampling), held, out / sampling / "supernet", {}
    )
    loop.run(Schedule(supernet_steps, 0), show=False)
    supernet = loop.stepper.average.requires_grad_()
    scorer, budget = (
        Scorer(supernet, held, settings.calibration_inputs),
        Budget(supernet, settings, recipe.size),
    )

    def next_generation(history, size, parents, generation):
        architectures = propose(space, history, size, parents, budget.fits, Random(generation))
        return [
            Candidate(
                generation=generation,
                architecture=a,
                parameters=supernet.count_parameters(a),
                ap=s.ap,
                ap50=s.ap50,
                latency_ms=0,
            )
            for a, s in zip(architectures, scorer.score(architectures), strict=True)
        ]

    # Both searches start from one random generation, and then score equally many more.
    evolved = next_generation([], population, 0, 0)
    at_random = evolved + next_generation(evolved, population * generations, 0, 100)
    for generation in range(1, generations + 1):
        evolved = evolved + next_generation(
            evolved, population, max(2, population // 3), generation
        )
    winners = {"evolution": ranked(evolved)[0], "random": ranked(at_random)[0]}

    # Fine-tuned scores come from val, which no inherited score has seen.
    tuning, tuned = finetuning_job(replace(job, validation=thinned(job.validation, 2 * images))), {}
    for architecture in dict.fromkeys(
        c.architecture for c in [*at_random[:candidates], *winners.values()]
    ):
        folder = out / sampling / f"candidate-{len(tuned)}"
        loop = TrainingLoop(
            supernet.extract(architecture), tuning, folder, {"architecture": str(architecture)}
        )
        loop.run(Schedule(finetune_steps, 1), show=False)
        tuned[architecture] = loop.result().scores.ap

    before = np.array([c.ap for c in at_random[:candidates]])
    after = np.array([tuned[c.architecture] for c in at_random[:candidates]])
    report = {
        "sampling": sampling,
        "tau": tau_with_interval(before, after),
        "inherited": [statistics.fmean(before), statistics.stdev(before)],
        "finetuned": [statistics.fmean(after), statistics.stdev(after)],
        **{name: [str(c.architecture), c.ap, tuned[c.architecture]] for name, c in winners.items()},
    }
    print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)
