"""How much of each stage a search does."""

import copy
import math
import statistics
import warnings
from dataclasses import replace
from functools import partial
from random import Random

from uavkernels.errors import DataWarning
from uavkernels.models.deploy.detector import Detector
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.training.evaluation import estimate_scoring_seconds
from uavkernels.models.training.job import Job
from uavkernels.models.training.schedule import TimeLimit, has_a_pace, usual_pace
from uavkernels.models.training.stepper import Stepper
from uavkernels.search.budget import Budget
from uavkernels.search.extraction import scoring_tools
from uavkernels.search.fitness import Scorer, thinned
from uavkernels.search.settings import SearchSettings
from uavkernels.search.supernet import Supernet
from uavkernels.settings import Settings
from uavkernels.timing import median_seconds, wall_seconds

TIMING_SHARE, SAFETY_SHARE = 0.02, 0.06
EVOLUTION_SHARE = 0.27
# Of the time for training. Slices that vary in size lose more by sharing, and need longer alone.
SUPERNET_SHARE, SUPERNET_SHARE_WITH_SIZES = 0.6, 1 / 3
USUAL_FRONT_LENGTH, MOST_FRONT_IMAGES = 8, 500  # Each of its models is scored on val images.
# Under a time limit, the population shrinks before the generations do, and the images last.
FEWEST_GENERATIONS, SMALLEST_POPULATION, FEWEST_IMAGES = 3, 10, 16


class Plan(Settings):
    supernet_steps: int
    population: int
    generations: int
    fitness_images: int
    finetune_steps: int


def plan_by_epochs(job: Job, held: Job, settings: SearchSettings) -> Plan:
    return Plan(
        supernet_steps=settings.supernet_epochs * held.steps_per_epoch,
        population=settings.population,
        generations=settings.generations,
        fitness_images=len(held.validation),
        finetune_steps=settings.finetune_epochs * job.steps_per_epoch,
    )


def plan_by_time(
    supernet: Supernet, job: Job, held: Job, settings: SearchSettings, limit: TimeLimit, ranks: int
) -> Plan:
    """Times a little of each stage on a copy of the supernet."""
    trial = copy.deepcopy(supernet).to(job.device)
    step = _step_seconds(trial, held, limit)
    finetune_step = step
    if settings.sampling == "sandwich":  # It trains four architectures, which may share a backbone.
        finetune_step /= 4 if supernet.space.size_choices else 2.5
    random = Random(0)
    samples = [trial.space.sample(random) for _ in range(3)]
    detector = Detector(trial.extract(samples[0]), job.training.classes, job.inference)
    validation = estimate_scoring_seconds(detector, job.validation)
    if settings.front:
        validation *= 1 + USUAL_FRONT_LENGTH * min(1, MOST_FRONT_IMAGES / len(job.validation))
    per_candidate, per_image = _candidate_seconds(trial, held, settings, samples)

    seconds = max(0.0, (1 - SAFETY_SHARE) * limit.left() - validation)
    population, generations, images, evolution = fit_evolution(
        EVOLUTION_SHARE * seconds, per_candidate, per_image / ranks, len(held.validation), settings
    )
    training = max(seconds - evolution, (1 - EVOLUTION_SHARE) * seconds)
    overrun = training + evolution + validation - limit.left()
    if overrun > 0.1 * limit.seconds:
        warnings.warn(
            f"{limit.seconds / 60:g} minutes are too few for this search: evolution alone "
            f"takes {evolution / 60:.1f}, and it will end about {overrun / 60:.1f} minutes late",
            DataWarning,
            stacklevel=2,
        )
    share = SUPERNET_SHARE_WITH_SIZES if supernet.space.size_choices else SUPERNET_SHARE
    return Plan(
        supernet_steps=max(1, int(share * training / step)),
        population=population,
        generations=generations,
        fitness_images=images,
        finetune_steps=max(1, int((1 - share) * training / finetune_step)),
    )


def fit_evolution(
    seconds: float, per_candidate: float, per_image: float, images: int, settings: SearchSettings
) -> tuple[int, int, int, float]:
    """The population, generations and fitness images that fit the time, and their cost."""
    affordable = int(seconds / (per_candidate + per_image * images))
    fewest = min(FEWEST_GENERATIONS, settings.generations)
    population = min(settings.population, max(SMALLEST_POPULATION, affordable // (fewest + 1)))
    generations = min(settings.generations, max(fewest, affordable // population - 1))
    candidates = population * (generations + 1)
    images = min(
        images, max(FEWEST_IMAGES, math.floor((seconds / candidates - per_candidate) / per_image))
    )
    return population, generations, images, candidates * (per_candidate + per_image * images)


def _step_seconds(supernet: Supernet, job: Job, limit: TimeLimit) -> float:
    stepper, stream = Stepper(supernet, job.recipe), job.batches()
    times: list[float] = []
    while not has_a_pace(times, TIMING_SHARE * limit.seconds, limit):
        times.append(
            wall_seconds(lambda: stepper.step(*next(stream), job.recipe.learning_rate / 10))
        )
    return usual_pace(times)


def _candidate_seconds(
    supernet: Supernet, held: Job, settings: SearchSettings, samples: list[Architecture]
) -> tuple[float, float]:
    """Return what a candidate costs in itself, and for each image."""
    few = replace(held, validation=thinned(held.validation, FEWEST_IMAGES // 2))
    extractor, scorer = scoring_tools(supernet, few, settings)
    budget = Budget(extractor, settings)
    budget.latency_ms(budget.reference)
    # A budget remembers each latency, so every round takes another architecture.
    per_candidate = statistics.median(
        wall_seconds(partial(budget.latency_ms, own)) for own in samples
    )
    if scorer is not extractor:  # It has yet to estimate its own statistics.
        per_candidate *= 2
        scorer = Scorer(supernet, few, 0)
    seconds = median_seconds(lambda: scorer.score(samples), rounds=3)
    return per_candidate, seconds / len(samples) / len(few.validation)
