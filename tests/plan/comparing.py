import numpy as np
import torch

from uavkernels.models.deploy.plan.compiled import Plan
from uavkernels.models.deploy.torch_runner import to_inputs


def noise(batch, height, width):
    """Other pixels than a plan is recorded with."""
    return np.random.default_rng(1).integers(256, size=(batch, height, width, 3), dtype=np.uint8)


def check_plan(network, size=(13, 21), in_torch=()):
    """Compares a function of one image with its plan, and returns the plan."""
    plan, pixels = Plan(network, size), noise(3, *size)
    assert plan.torch_ops == list(in_torch)
    found = plan(pixels)
    for index in range(len(pixels)):
        with torch.no_grad():
            expected = network(to_inputs(pixels[index : index + 1], torch.device("cpu")))
        for ours, theirs in zip(found, expected, strict=True):
            scale = theirs.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(
                torch.from_numpy(ours[index]), theirs[0], rtol=0, atol=1e-5 * scale, equal_nan=True
            )
    return plan
