"""A GPU adds up depthwise branches on each call of the op, so prediction must pass it only one."""

from unittest import mock

import numpy as np
import pytest

pytest.importorskip("pydantic")

from uavkernels import ops
from uavkernels.models import Detector, InferenceSettings, create_model
from uavkernels.nn import depthwise

from ..helpers import TINY_AUTOUAVFORMER, TINY_MODEL
from .stand_in_device import stand_in_cuda


def spy_on(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


@pytest.mark.parametrize(
    ("name", "sizes"), [("hsf-detr-nano", TINY_MODEL), ("autouavformer-nano", TINY_AUTOUAVFORMER)]
)
def test_prediction_merges_the_branches_once(name, sizes):
    model, frame = create_model(name, num_classes=1, **sizes), np.zeros((64, 64, 3), np.uint8)
    with stand_in_cuda(), spy_on(depthwise, "merge_weights") as merge:
        detector = Detector(model.to("cuda"), ["car"], InferenceSettings(size=64), cuda_graph=False)
        detector.predict(frame)
        assert merge.called
        merge.reset_mock()
        with spy_on(ops, "multi_kernel_depthwise_conv2d") as op:
            detector.predict(frame)
        assert not merge.called
    assert op.called
    for (_, weights, biases), named in op.call_args_list:
        assert (len(weights), len(biases), named.get("identity", False)) == (1, 1, False)
