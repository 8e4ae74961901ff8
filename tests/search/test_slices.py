"""Candidates whose backbone, neck, decoder and scale differ too."""

import copy
from random import Random

import pytest
import torch

from uavkernels.errors import InputError
from uavkernels.models import create_model
from uavkernels.models.catalog import preset
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.training.job import Job
from uavkernels.search import Supernet
from uavkernels.search.extraction import Extractor
from uavkernels.search.run import configure_search
from uavkernels.search.settings import search_preset
from uavkernels.search.slicing import encode_on_slices
from uavkernels.search.space import crossover, size_genes

from ..helpers import count, randomise, some_targets

NANO = "autouavformer-nano"
SPACE = search_preset(NANO)[0]


def make(sampling="uniform", **options):
    config, _, space, _ = configure_search(NANO, options)
    return Supernet(config.replace(num_classes=3), space, sampling)


@pytest.mark.parametrize(
    "options",
    [
        {"stage_counts": (1, 2), "neck_widths": (16, 48, 64), "neck_depths": (0, 1, 2)},
        {"mkcd_centre": 5},
        {"mkcd": False},
    ],
)
@torch.no_grad()
def test_an_extracted_candidate_computes_what_its_slices_did_in_training(options):
    supernet, random = randomise(make(**options)).eval(), Random(0)
    images = torch.rand(1, 3, 96, 64)
    for architecture in [supernet.space.smallest(), *(supernet.space.sample(random) for _ in "ab")]:
        model = supernet.extract(architecture)
        assert count(model) == supernet.count_parameters(architecture) < count(supernet)
        _, maps = encode_on_slices(supernet, model.config, images)
        torch.testing.assert_close(model.encode(images), maps)


@pytest.mark.parametrize("centre", [3, 4, 5])
@torch.no_grad()
def test_a_narrower_neck_keeps_each_channel_with_its_own_weights(centre):
    """With every other channel silenced, the wide neck must give what the narrow one does."""
    supernet = randomise(make(mkcd_centre=centre, stage_counts=2, neck_widths=(32, 64))).eval()
    narrow = Architecture.parse(str(supernet.space.largest()).replace("_width=64", "_width=32"))
    model = supernet.extract(narrow)
    for name, tensor in supernet.state_dict().items():
        is_scale_or_shift = tensor.dim() == 1 and name.endswith(("weight", "bias"))
        if is_scale_or_shift and tensor.shape != model.state_dict()[name].shape:
            tensor.view(-1, 16)[:, 8:] = 0
    supernet.encoder.leave.weight.view(4, 16, -1)[:, 8:] = 0
    for bias in (bias for stage in supernet.neck.stages for bias in stage.kernels.biases):
        bias.view(-1, 16)[:, 8:] = 0
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(model.encode(images), supernet.encode(images), rtol=1e-3, atol=1e-3)


def test_a_step_trains_only_the_slices_that_it_drew(monkeypatch):
    supernet = randomise(make(sr_weight=1)).train()
    monkeypatch.setattr(supernet, "architectures_to_train", lambda: [SPACE.smallest()])
    losses = supernet(torch.rand(2, 3, 64, 64), some_targets(1, 2))
    sum(losses.values()).backward()
    assert "sr" in losses
    for weight, used in [
        (supernet.backbone.stages[0][0].conv.weight, list(range(32))),
        (supernet.projections[0].conv.weight, [n for n in range(64) if n % 16 < 8]),
    ]:
        assert weight.grad.flatten(1).any(1).nonzero().flatten().tolist() == used
    assert supernet.backbone.stages[0][1].conv.weight.grad is None
    assert supernet.decoder.layers[-1].feedforward[0].weight.grad.any()


def test_in_a_sandwich_the_others_learn_from_the_largest():
    losses = make("sandwich").train()(torch.rand(2, 3, 64, 64), some_targets(1, 2))
    assert losses["distillation"] > 0
    assert losses["distillation"].requires_grad


def test_every_way_of_breeding_stays_in_the_space_and_survives_as_text():
    random = Random(0)
    for _ in range(50):
        first, second = SPACE.sample(random), SPACE.sample(random)
        children = SPACE.mutate(first, random), SPACE.shrink(first, random)
        for own in (first, *children, crossover(first, second, random)):
            genes = size_genes(own.sizes)
            assert genes.keys() == SPACE.size_choices.keys()
            assert all(gene in SPACE.size_choices[name] for name, gene in genes.items())
            assert Architecture.parse(str(own)) == own
            assert SPACE.nearest(preset(NANO).config.replace(architecture=str(own))) == own


def test_the_preset_is_one_of_the_candidates():
    own = create_model(NANO, architecture=str(SPACE.nearest(preset(NANO).config))).state_dict()
    shapes = {name: tensor.shape for name, tensor in create_model(NANO).state_dict().items()}
    assert {name: tensor.shape for name, tensor in own.items()} == shapes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "{1; 1; 4; 32; 1; width=32}"}, "architecture.*must set one of"),
        ({"architecture": "{1; 1; 4; 32; 1; neck_depth=1; neck_depth=2}"}, "only once"),
        ({"architecture": "{1; 1; 4; 32; 1; neck_width=wide}"}, "needs numbers"),
        ({"architecture": "{1; 1; 4; 32; 1; neck_width=20}"}, "neck_width.*multiple of 8"),
        ({"architecture": "{1; 1; 4; 32; 1; input_scale=nan}"}, "input_scale"),
        ({"architecture": "{1; 1; 4; 32; 1; backbone_widths=32,48}"}, "backbone_widths"),
        ({"neck_width": 32, "mkcd": False}, "needs mkcd=true"),
        ({"backbone_depths": (1, 1, 1), "backbone": "hgnetv2_nano"}, "are for plain_nano"),
    ],
)
def test_sizes_that_cannot_be_built_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        create_model(NANO, **options)


def test_a_size_that_the_user_sets_or_the_model_lacks_is_not_searched():
    config, _, space, _ = configure_search(NANO, {"num_queries": 7, "backbone": "hgnetv2_nano"})
    assert {"query_counts", "p2_widths", "p4_depths"}.isdisjoint(space.size_choices)
    assert config.replace(architecture=space.largest()).num_queries == 7
    assert "neck_widths" in space.size_choices
    assert configure_search("autouavformer", {})[2].size_choices == {}


@torch.no_grad()
def test_each_candidate_gets_its_own_statistics_and_scale(dataset):
    config, recipe, space, _ = configure_search(NANO, {"size": 64, "batch_size": 2})
    job = Job.prepare(dataset, config, recipe, "cpu", 0, 0)
    supernet = randomise(Supernet(job.config, space))
    before = copy.deepcopy(supernet.state_dict())
    extractor = Extractor(supernet, job, 2)
    detector = extractor.detector(space.smallest())
    assert detector.inference.scale == 0.5 * job.inference.scale

    images, _ = next(job.batches())
    layer = detector.model.backbone.stem[0]
    torch.testing.assert_close(layer.norm.running_mean, layer.conv(images).mean((0, 2, 3)))
    assert (layer.norm.momentum, layer.norm.training) == (config.norm_momentum, False)
    torch.testing.assert_close(supernet.state_dict(), before, rtol=0, atol=0)
