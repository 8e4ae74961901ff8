"""One 640x640 image through a fused model on a GPU, by the wall clock."""

from functools import partial

import pytest
import torch

import uavkernels

from .gpu_timing import DEVICE, HAS_GPU, ROUNDS, skip_without_gpu

pytestmark = pytest.mark.gpu

SIDE, DTYPE = (640, torch.bfloat16) if HAS_GPU else (96, torch.float32)


@pytest.mark.parametrize(
    "way", ["reference", "reference, replayed", "kernels", "kernels, replayed"]
)
@pytest.mark.parametrize("name", ["hsf-detr", "autouavformer"])
@torch.no_grad()
def test_gpu_prediction(benchmark, request, name, way):
    skip_without_gpu(request.config)
    pytest.importorskip("pydantic")
    from uavkernels.models import create_model
    from uavkernels.models.replay import Replayed

    torch.manual_seed(0)
    model = create_model(name, num_classes=10).fuse().to(DEVICE, DTYPE)
    images = torch.rand(1, 3, SIDE, SIDE, device=DEVICE, dtype=DTYPE)
    network = partial(Replayed(model) if "replayed" in way else model, images)
    if "reference" in way:
        network = uavkernels.backend("reference")(network)
    benchmark.group, benchmark.name = f"predicting with {name}", way
    benchmark.extra_info |= {"case": f"`{name}`", "direction": "prediction", "rival": way}
    boxes = benchmark.pedantic(lambda: network().boxes.cpu(), rounds=ROUNDS, warmup_rounds=3)
    assert boxes.isfinite().all()
