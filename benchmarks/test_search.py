"""Scoring a generation of 50 with the full-size supernet, on 640x640 images."""

from random import Random

import pytest
import torch

import uavkernels
from uavkernels.allocator import keep_freed_memory
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.models.catalog import preset
from uavkernels.models.training.job import Job
from uavkernels.search import SearchSettings, SearchSpace, Supernet
from uavkernels.search.budget import Budget
from uavkernels.search.evolution import propose
from uavkernels.search.extraction import Extractor
from uavkernels.search.fitness import Scorer


@pytest.mark.parametrize("way", ["together", "one_by_one_on_the_reference"])
def test_generation(benchmark, tmp_path, way):
    keep_freed_memory()
    write_synthetic_set(tmp_path / "set", train=1, val=1, size=(640, 640))
    config, recipe, _ = preset("autouavformer")
    job = Job.prepare(tmp_path / "set", config, recipe, "cpu", 0, 0)
    torch.manual_seed(0)
    supernet = Supernet(job.config, SearchSpace())
    fits = Budget(Extractor(supernet, job, 0), SearchSettings()).fits
    generation = propose(supernet.space, [], 50, 10, fits, Random(0))
    # BatchNorm calibration is left out: it costs the same either way, and once for all images.
    scorer = Scorer(supernet, job, calibration_inputs=0)
    scorer.score(generation[:1])

    @uavkernels.backend("reference")
    def one_by_one(architectures):
        return [score for architecture in architectures for score in scorer.score([architecture])]

    benchmark.group, benchmark.name = "scoring 50 candidates", way
    scores = benchmark.pedantic(scorer.score if way == "together" else one_by_one, (generation,))
    assert len(scores) == 50
