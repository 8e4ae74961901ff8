"""Each drop-in beside its original on the CPU, at its users' usual shapes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from uavkernels import compat
from uavkernels.workloads.comparison import relative_error

from .devices import bench_for
from .rounds import compare_models, on_our_clock


def attention(shapes, queries=None):
    """With no `queries` it is an encoder's, in which each pixel looks around itself."""
    source = pytest.importorskip("transformers.models.mask2former.modeling_mask2former")
    areas = torch.tensor(shapes).prod(1)
    if queries is None:
        centres = torch.cat([identity_grid(*shape).view(-1, 2) / 2 + 0.5 for shape in shapes])
    else:
        centres = torch.rand(queries, 2)
    size = 1, len(centres), 8, len(shapes), 4
    locations = centres[:, None, None, None] + 0.03 * torch.randn(*size, 2)

    def ours(value, locations, weights):
        levels = torch.tensor(shapes), areas.cumsum(0) - areas
        return compat.MSDeformAttnFunction.apply(value, *levels, locations, weights, 64)

    def original(value, locations, weights):
        return source.multi_scale_deformable_attention(value, shapes, locations, weights)

    return ours, original, [torch.randn(1, int(areas.sum()), 8, 32), locations, torch.rand(size)]


def identity_grid(height, width):
    return F.affine_grid(torch.eye(2, 3)[None], (1, 1, height, width), align_corners=False)


def warping(channels, height, width):
    grid = identity_grid(height, width) + 4 / width * torch.randn(1, height, width, 2)
    functions = (partial(f, align_corners=True) for f in (compat.grid_sample, F.grid_sample))
    return *functions, [torch.randn(1, channels, height, width), grid]


def lookup(batch, side, places):
    """One-channel maps that are read at a few places, as masks and correlation volumes are."""
    functions = (partial(f, align_corners=False) for f in (compat.grid_sample, F.grid_sample))
    return *functions, [torch.randn(batch, 1, *side), 2 * torch.rand(batch, *places, 2) - 1]


def convolution(channels, height, width):
    torchvision = pytest.importorskip("torchvision")

    def run(function, x, offset, weight, mask):
        return function(x, offset, weight, padding=1, mask=mask)

    x, offset, mask = (torch.randn(1, count, height, width) for count in (channels, 18, 9))
    functions = (partial(run, f) for f in (compat.deform_conv2d, torchvision.ops.deform_conv2d))
    return *functions, [x, offset, torch.randn(channels, channels, 3, 3), mask.sigmoid()]


PYRAMID = [(64, 84), (32, 42), (16, 21), (8, 11)]
CASES = {
    "Deformable DETR encoder, 512x672": partial(attention, PYRAMID),
    "Deformable DETR decoder, 300 queries": partial(attention, PYRAMID, 300),
    "Mask2Former encoder, 512x512": partial(attention, [(16, 16), (32, 32), (64, 64)]),
    "image warping, 1x512x512": partial(warping, 1, 512, 512),
    "image warping, 3x256x448": partial(warping, 3, 256, 448),
    "image warping, 3x720x1280": partial(warping, 3, 720, 1280),
    "flow warping, 32x96x128": partial(warping, 32, 96, 128),
    "flow warping, 64x180x320": partial(warping, 64, 180, 320),
    "flow warping, 128x48x64": partial(warping, 128, 48, 64),
    "flow warping, 256x64x64": partial(warping, 256, 64, 64),
    "Mask2Former points, 20x256x256": partial(lookup, 20, (256, 256), (12544, 1)),
    "RAFT lookup, 2852x46x62": partial(lookup, 2852, (46, 62), (9, 9)),
    "DCNv2, 128x64x84": partial(convolution, 128, 64, 84),
    "DCNv2, 256x32x42": partial(convolution, 256, 32, 42),
    "DCNv2, 512x16x21": partial(convolution, 512, 16, 21),
}


@pytest.mark.parametrize("direction", ["forward", "with_backward"])
@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(",", "").replace(" ", "_"))
@on_our_clock
def test_compat(benchmark, request, name, direction):
    bench = bench_for(False, request.config)
    torch.manual_seed(0)
    ours, original, inputs = CASES[name]()
    inputs = [tensor.requires_grad_(direction == "with_backward") for tensor in inputs]

    def run(function):
        out = function(*inputs)
        gradients = torch.autograd.grad(out, inputs, out.detach()) if out.requires_grad else ()
        return out.detach(), *gradients

    (out, *gradients), (expected, *wanted) = run(ours), run(original)
    assert relative_error(out, expected) < bench.tolerance
    for gradient, exact in zip(gradients, wanted, strict=True):
        # By the norm: among millions of places, some sit where a derivative jumps.
        assert (gradient - exact).norm() <= 1e-2 * exact.norm()
    calls = {"ours": partial(run, ours), "original": partial(run, original)}
    compare_models(benchmark, name, f"drop-in, {direction.replace('_', ' ')}", bench, calls)
