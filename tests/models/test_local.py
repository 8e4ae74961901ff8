"""A local network treats a place alike, whatever the size of the input around it."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uavkernels.errors import InputError
from uavkernels.models import Target, create_model
from uavkernels.models.catalog import preset
from uavkernels.models.networks.layers.windows import in_windows
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job

from ..helpers import TINY_MODEL, randomise

NANO = {"hsf-detr-nano": TINY_MODEL, "autouavformer-nano": {"width": 32, "sr_weight": 0}}


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 6))
def test_each_pixel_gets_the_result_of_one_whole_window_that_holds_it(height, width, side):
    x = torch.randn(2, 3, height, width)
    found = in_windows(lambda window: window - window.mean((2, 3), keepdim=True), x, side)
    for y, column in [(0, 0), (height - 1, width - 1), (height // 2, width // 3)]:
        top = max(0, min(y // side * side, height - side))
        left = max(0, min(column // side * side, width - side))
        mean = x[:, :, top : top + side, left : left + side].mean((2, 3))
        torch.testing.assert_close(found[:, :, y, column], x[:, :, y, column] - mean)


def with_a_patch(size, corner):
    """A plain picture with the same noise somewhere."""
    images = torch.full((1, 3, *size), 0.5)
    patch = torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(0))
    images[0, :, corner[0] : corner[0] + 96, corner[1] : corner[1] + 96] = patch
    return images


@pytest.mark.parametrize("name", NANO)
@torch.no_grad()
def test_a_patch_gives_the_same_pixel_boxes_in_inputs_of_other_sizes(name):
    options = NANO[name] | {"num_queries": 100_000}  # So that every token is a query.
    model = randomise(create_model(name, num_classes=2, **options)).fuse()
    found = []
    for size, corner in [((960, 960), (432, 432)), ((1152, 1344), (624, 816))]:
        logits, boxes = (tensor[0] for tensor in model(with_a_patch(size, corner)))
        boxes = boxes * torch.tensor(size[::-1] * 2) - torch.tensor([*corner[::-1], 0, 0])
        near = (boxes[:, :2] - 48).abs().amax(1) < 60
        found.append(torch.cat([boxes, 10 * logits], dim=1)[near])
    assert len(found[0]) > 50
    # Windows pass a trace of the far border on, and a box may cross the edge of what is compared.
    assert torch.cdist(*found, p=torch.inf).amin(1).quantile(0.9) < 0.2


@pytest.mark.parametrize("name", NANO)
@torch.no_grad()
def test_more_queries_change_nothing_in_the_first_ones(name):
    few = randomise(create_model(name, **NANO[name] | {"num_queries": 5})).eval()
    many = create_model(name, **NANO[name] | {"num_queries": 30}).eval()
    many.load_state_dict(few.state_dict())
    images = torch.rand(1, 3, 96, 128)
    for first, all_of_them in zip(few(images), many(images), strict=True):
        torch.testing.assert_close(first, all_of_them[:, :5], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_larger_input_gets_more_queries():
    model = create_model("autouavformer-nano").eval()
    counts = [model(torch.rand(1, 3, side, side)).logits.shape[1] for side in (96, 192, 384)]
    assert counts == [40, 40, 80]


@pytest.mark.parametrize("name", NANO)
def test_every_weight_learns_on_an_input_of_several_windows(name):
    model = randomise(create_model(name, num_classes=2, **NANO[name]))
    target = Target(torch.tensor([1]), torch.tensor([[0.5, 0.4, 0.1, 0.1]]))
    sum(model(torch.rand(2, 3, 200, 250), [target] * 2).values()).backward()
    for key, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key  # noqa: PT018


@pytest.mark.parametrize("option", ["pretrained", "zero_pad_stem"])
def test_the_plain_backbone_refuses_the_options_of_timms(option):
    with pytest.raises(InputError, match="plain_nano"):
        create_model("autouavformer-nano", **{option: True})


@pytest.mark.parametrize(("local", "sides"), [(True, [64, 128, 64]), (False, [64, 64, 64])])
def test_only_a_local_network_trains_on_stitched_inputs(dataset, local, sides):
    settings = configure(preset("hsf-detr-nano"), {"size": 64, "batch_size": 4, "local": local})
    job = Job.prepare(dataset, *settings, "cpu", 0, 0)
    assert [images.shape[3] for images, _ in itertools.islice(job.batches(), 3)] == sides
    assert next(job.batches(first_step=1))[0].shape[3] == sides[1]
