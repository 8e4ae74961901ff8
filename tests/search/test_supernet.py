import copy
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from uavkernels.models.catalog import preset
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job
from uavkernels.search import SearchSettings, SearchSpace, Supernet, fitness
from uavkernels.search.fitness import Scorer, hold_out, thinned

from ..helpers import TINY_AUTOUAVFORMER, count, randomise, some_targets

SPACE = SearchSpace(
    depths=(1, 2, 3, 4),
    mlp_ratios=(1, 2, 3, 4),
    head_counts=(1, 2, 4, 8),
    encoder_widths=(32, 48, 64, 80, 96),
)


def make(model="autouavformer-nano", space=SPACE, sampling="uniform", **options):
    config, _ = configure(preset(model), options)
    return randomise(Supernet(config.replace(num_classes=3), space, sampling)).eval()


@pytest.mark.parametrize(
    ("arguments", "samples"),
    [
        ({}, 8),
        ({"mkcd": False}, 2),
        ({"mkcd_centre": 3}, 2),
        ({"model": "autouavformer", "space": SearchSpace()}, 2),
    ],
)
@torch.no_grad()
def test_an_extracted_candidate_has_the_same_output_and_the_analytic_count(arguments, samples):
    supernet, random = make(**arguments), Random(0)
    images = torch.rand(1, 3, 96, 64)
    levels = supernet.project(
        supernet.backbone(images.contiguous(memory_format=torch.channels_last))
    )
    for architecture in [
        supernet.space.smallest(),
        *(supernet.space.sample(random) for _ in range(samples)),
    ]:
        model = supernet.extract(architecture)
        assert count(model.deployable()) == supernet.count_parameters(architecture)
        expected = supernet.decode(supernet.mix(levels, architecture), torch.ones(2))
        torch.testing.assert_close(model(images), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("sampling", "each_step", "distinct"), [("uniform", 1, 5), ("max", 1, 1), ("sandwich", 4, 12)]
)
def test_the_sampling_rules(sampling, each_step, distinct):
    supernet = make(sampling=sampling, **TINY_AUTOUAVFORMER).train()
    steps = [supernet.architectures_to_train() for _ in range(5)]
    assert {len(step) for step in steps} == {each_step}
    assert len({architecture for step in steps for architecture in step}) == distinct
    sum(supernet(torch.rand(2, 3, 64, 64), some_targets(1, 2)).values()).backward()
    if sampling != "uniform":
        assert supernet.encoder.layers[-1].expand.weight.grad[-1, -1] != 0


@pytest.fixture
def job(dataset):
    options = {**TINY_AUTOUAVFORMER, "size": 64, "batch_size": 2}
    return Job.prepare(dataset, *configure(preset("autouavformer-nano"), options), "cpu", 0, 0)


@pytest.fixture
def detections_as_scores(monkeypatch):
    """An untrained model's AP is zero whatever it does, which would prove nothing."""
    monkeypatch.setattr(
        fitness, "score", lambda _, found: [image.scores.tolist() for image in found]
    )


@pytest.mark.parametrize("calibration_inputs", [0, 4])
def test_candidates_leave_no_trace_on_each_other_or_the_supernet(
    job, calibration_inputs, detections_as_scores
):
    supernet = make(**TINY_AUTOUAVFORMER)
    before = copy.deepcopy(supernet.state_dict())
    a, b = SPACE.smallest(), SPACE.largest()
    scorer = Scorer(supernet, job, calibration_inputs)
    first, other, again = scorer.score([a, b, a])
    assert (
        first
        == again
        == scorer.score([b, a])[1]
        == Scorer(supernet, job, calibration_inputs).score([a])[0]
    )
    assert first != other
    torch.testing.assert_close(supernet.state_dict(), before, rtol=0, atol=0)


def test_a_generation_shares_each_backbone_pass(job):
    scorer, passes = Scorer(make(**TINY_AUTOUAVFORMER), job, 0), []
    scorer.supernet.backbone.register_forward_hook(lambda *_: passes.append(1))
    assert len(scorer.score([SPACE.sample(Random(seed)) for seed in range(5)])) == 5
    assert len(passes) == 1


def test_fitness_images_are_neither_trained_on_nor_reported(job):
    quarter = SearchSettings(fitness_share=0.25)
    held = hold_out(job, quarter)
    assert sorted([*held.training.paths, *held.validation.paths]) == sorted(job.training.paths)
    assert len(held.validation) == 1
    assert {
        hold_out(replace(job, seed=seed), quarter).validation.paths[0] for seed in range(9)
    } != set(held.validation.paths)


PER_BOX = ("boxes", "labels", "areas", "crowd", "difficult")


def mostly_empty(job, count):
    """Frames with unpadded numbers, of which only two in the middle hold an object."""
    starts = (np.arange(count + 1) - count // 2).clip(0, 2)
    paths = np.array([f"frame{index}.jpg" for index in range(count)])
    rows = {name: getattr(job.training, name)[:2] for name in PER_BOX}
    per_image = {"paths": paths, "ids": paths, "sizes": np.ones((count, 2))}
    per_image["numeric_ids"] = np.zeros(count, bool)
    return replace(job.training, starts=starts, stated_rows=np.arange(2), **per_image, **rows)


def test_thinning_keeps_the_few_images_that_hold_objects(job):
    few = thinned(mostly_empty(job, 200), 16)
    assert (len(few), len(few.boxes)) == (16, 2)
    assert len(thinned(mostly_empty(job, 200), 200)) == 200


def on_a_clip(job):
    """It has 160 frames, each with an object."""
    split = mostly_empty(job, 160)
    rows = {name: getattr(split, name).repeat(80, 0) for name in PER_BOX}
    rows["stated_rows"] = np.arange(160)
    return replace(job, training=replace(split, starts=np.arange(161), **rows))


def frames_of(split):
    return np.array([int(path[5:-4]) for path in split.paths])


def test_fitness_images_are_runs_of_neighbouring_frames(job):
    held = hold_out(on_a_clip(job), SearchSettings(fitness_share=0.5))
    assert set(np.bincount(frames_of(held.validation) // 10)) == {0, 10}


def test_seen_fitness_images_come_from_all_over_and_leave_the_supernets_as_they_were(job):
    unseen, mixed = (
        hold_out(on_a_clip(job), SearchSettings(fitness_share=0.5, fitness_seen=share))
        for share in (0, 0.25)
    )
    assert frames_of(mixed.training).tolist() == frames_of(unseen.training).tolist()
    frames = frames_of(mixed.validation)
    assert (len(set(frames)), np.isin(frames, frames_of(mixed.training)).sum()) == (80, 20)
    assert len(set(frames // 10)) == 16


def test_a_supernet_refuses_to_be_fused():
    with pytest.raises(RuntimeError, match="extract"):
        make(**TINY_AUTOUAVFORMER).fuse()
