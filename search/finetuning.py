"""Trains a candidate on all the training images, from the weights that it inherits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.training.checkpoint import saved_settings
from uavkernels.models.training.job import Job
from uavkernels.models.training.loop import TrainingLoop
from uavkernels.models.weights import load_weights
from uavkernels.search.distillation import Student
from uavkernels.search.extraction import Extractor, job_for


def finetuning_loop(
    extractor: Extractor,
    architecture: Architecture,
    job: Job,
    rate_share: float,
    folder: Path,
    settings: dict[str, Any],
    teacher: Path | None = None,
) -> TrainingLoop:
    """Return the loop that fine-tunes a candidate, or goes on with that.

    Args:
        extractor: Gives the candidate's weights.
        architecture: The candidate.
        job: The search's data, model and recipe.
        rate_share: The share of the recipe's learning rate to train at.
        folder: Where the run is saved.
        settings: What its `run.json` is to state, beside the candidate's config and rate.
        teacher: The weights of a model to distil, if any.
    """
    recipe = job.recipe.replace(learning_rate=rate_share * job.recipe.learning_rate)
    # Another seed, or it would replay the supernet's augmentation.
    own = replace(job_for(job, architecture), recipe=recipe, seed=job.seed + 1)
    # A resume must repeat the rate that its checkpoint states, which once was the supernet's.
    rate = (saved_settings(folder) or recipe.model_dump())["learning_rate"]
    settings = settings | own.config.model_dump(mode="json") | {"learning_rate": rate}

    model = extractor.model(architecture)
    if teacher is not None:
        model = Student(model, load_weights(teacher)[0].to(job.device))
    loop = TrainingLoop(model, own, folder, settings)
    # Queries that do for prediction are too few for a mosaic, whose objects would be matched with
    # far boxes. The average, which is scored and saved, keeps the candidate's own number.
    queries = max(own.config.num_queries, job.config.num_queries)
    model.decoder.selection.config = own.config.replace(num_queries=queries)
    return loop
