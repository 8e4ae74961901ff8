import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import uavkernels
from uavkernels.models import create_model
from uavkernels.models.deploy.profiling import profile
from uavkernels.nn import MultiKernelDepthwiseConv2d
from uavkernels.ops.flops import FORMULAS

from ..ops.harness import attention


def test_a_worked_case():
    inner = nn.Sequential(MultiKernelDepthwiseConv2d(4, [3, (1, 5)], bias=False))
    result = profile(nn.Sequential(nn.Conv2d(2, 4, 1), inner), torch.rand(1, 2, 5, 6))
    dense, depthwise = 2 * 2 * 4 * 30, 2 * 11 * 4 * 30  # The branches cover 11 taps between them.
    counts = {name: (cost.parameters, cost.flops) for name, cost in result.modules.items()}
    assert (counts["0"], counts["1"]) == ((12, dense), (56, depthwise))
    assert counts[""] == (68, dense + depthwise)
    assert result.ops["uavkernels.multi_kernel_depthwise_conv2d"].calls == 1
    assert sum(cost.seconds for cost in result.ops.values()) == pytest.approx(
        result.modules[""].seconds
    )


def test_attention_counts_as_torch_counts_its_formula():
    def flops(backend):
        with (
            uavkernels.backend(backend),
            FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter,
        ):
            attention()()
        return counter.get_total_flops()

    assert flops("cpu") == flops("reference") > 0


def test_a_models_count_hardly_depends_on_the_back_end():
    model, images = create_model("hsf-detr-nano").fuse(), torch.rand(1, 3, 96, 96)
    with uavkernels.backend("reference"):
        expected = profile(model, images).modules[""].flops
    assert profile(model, images).modules[""].flops == pytest.approx(expected, rel=0.03)
