"""Training on a stand-in for CUDA: every tensor is where it should be, and the host runs ahead."""

import pytest
import torch

pytest.importorskip("pydantic")

from uavkernels.models import Target, create_model
from uavkernels.models.catalog import preset
from uavkernels.models.training.arguments import configure
from uavkernels.models.training.job import Job
from uavkernels.models.training.stepper import Stepper

from ..helpers import LEAN_MODEL, TINY_AUTOUAVFORMER, some_targets
from .stand_in_device import stand_in_cuda

# As the full models train: with denoising queries, and the proposals matched as one more head.
AS_IN_THE_PAPERS = {"local": False, "dense_matches": 0, "denoising_queries": 8}


def moved(images, targets, device):
    return images.to(device), [Target(*(part.to(device) for part in own)) for own in targets]


def batch_on(device, side, *counts):
    return moved(torch.rand(len(counts), 3, side, side), some_targets(*counts), device)


# Half of what a step made at batch 8 when Muon, matching and the losses were loops.
@pytest.mark.parametrize(
    ("name", "most_calls"), [("hsf-detr-nano", 1738), ("autouavformer-nano", 1456)]
)
def test_a_step_makes_few_calls_and_waits_twice_whatever_the_batch(name, most_calls):
    model = create_model(name, num_classes=3)
    with stand_in_cuda() as gpu:
        stepper, seen = Stepper(model.to("cuda"), preset(name).recipe, cuda_graph=False), []
        for objects in ([1, 1], [0, 2], [3, 0, 9, 1]):
            batch = batch_on("cuda", 192, *objects)
            with gpu.counting() as counts:
                assert stepper.step(*batch, 1e-3)
            seen.append(counts)
    assert [len(counts.syncs) for counts in seen[1:]] == [2, 2], seen[-1].syncs
    assert seen[1].calls == seen[2].calls
    assert seen[2].calls.total() <= most_calls


@pytest.mark.parametrize(
    ("name", "options", "precision"),
    [
        ("hsf-detr-nano", LEAN_MODEL, "float16"),
        ("autouavformer-nano", TINY_AUTOUAVFORMER, "bfloat16"),
    ],
)
def test_denoising_and_half_precision_add_no_wait(name, options, precision):
    model = create_model(name, num_classes=3, **options | AS_IN_THE_PAPERS)
    recipe = preset(name).recipe.replace(precision=precision, optimizer="adamw")
    with stand_in_cuda() as gpu:
        stepper = Stepper(model.to("cuda"), recipe, cuda_graph=False)
        batch = batch_on("cuda", 64, 2, 20)
        stepper.step(*batch, 1e-3)
        with gpu.counting() as counts:
            stepper.step(*batch, 1e-3)
    assert len(counts.syncs) == 2, counts.syncs


def test_a_step_on_the_device_has_the_cpus_losses_and_restores_there():
    model, twin = (create_model("hsf-detr-nano", num_classes=3, **LEAN_MODEL) for _ in range(2))
    recipe, batch = preset("hsf-detr-nano").recipe, batch_on("cpu", 64, 2, 3)
    on_cpu = Stepper(model, recipe)
    on_cpu.step(*batch, 1e-3)
    with stand_in_cuda():
        stepper = Stepper(twin.to("cuda"), recipe, cuda_graph=False)
        stepper.restore(on_cpu.state())
        found = stepper.step(*moved(*batch, "cuda"), 1e-3)
    assert found == pytest.approx(on_cpu.step(*batch, 1e-3), rel=1e-3)


def test_a_batch_reaches_the_device_in_one_pinned_copy_of_bytes(dataset):
    settings = configure(preset("hsf-detr-nano"), {"size": (65, 67), "batch_size": 3})
    expected = next(Job.prepare(dataset, *settings, "cpu", 0, 0).batches())
    with stand_in_cuda() as gpu:
        stream = Job.prepare(dataset, *settings, "cuda", 0, 0).batches()
        with gpu.counting() as counts:
            images, targets = next(stream)
        assert all(tensor.is_cuda for tensor in (images, *targets[0]))
        found = moved(images, targets, "cpu")
    assert (counts.syncs, [dtype for dtype, _ in counts.uploads]) == ([], [torch.uint8])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
