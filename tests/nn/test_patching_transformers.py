import copy
import functools
import importlib
import io
import pickle

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import uavkernels

from ..helpers import randomise
from ..ops.harness import Recorder
from .patched import assert_patch_keeps_everything, make_up, results

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

DETR = {"d_model": 32, "num_queries": 6, "decoder_layers": 2, "encoder_layers": 1}
DETR |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "tie_word_embeddings": False}
REAL_TIME = DETR | {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
REAL_TIME |= {"encoder_in_channels": [8] * 3}
MASKS = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "num_queries": 6}
MASKS |= {"encoder_layers": 2, "decoder_layers": 2}
MASKS |= {"encoder_feedforward_dim": 16, "dim_feedforward": 16}
FAMILIES = {"RTDetr": REAL_TIME, "RTDetrV2": REAL_TIME, "DFine": REAL_TIME}
FAMILIES |= {"DeformableDetr": DETR | {"decoder_layers": 1}, "Mask2Former": MASKS}
# One family for each way in which transformers reaches its formula.
WAYS = ["RTDetr", "DFine", "RTDetrV2", "Mask2Former"]


class Features(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        out = self.model(images)
        return out.get("last_hidden_state", out.get("transformer_decoder_last_hidden_state"))


@functools.cache
def tiny(family, **options):
    torch.manual_seed(0)
    stages = [1, 2, 3, 4] if family == "Mask2Former" else [2, 3, 4]
    backbone = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=stages,
    )
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, **FAMILIES[family], **options
    )
    return Features(randomise(getattr(transformers, f"{family}Model")(config))).eval()


def patched_copy(family):
    model = copy.deepcopy(tiny(family))
    return model, uavkernels.patch(model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_outputs_and_gradients_stay_the_same(family, batch):
    swaps = assert_patch_keeps_everything(tiny(family), torch.rand(batch, 3, 64, 96))
    assert str(swaps) == "2 x deformable attention"


@pytest.mark.parametrize("family", WAYS)
def test_copies_and_pickles_stay_patched_and_can_be_restored(family):
    (model, swaps), images = patched_copy(family), torch.rand(1, 3, 64, 64)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert results(twin, images)[1] == 2
        assert uavkernels.unpatch(twin) == list(swaps)
        assert uavkernels.unpatch(twin) == []
        assert make_up(twin) == make_up(tiny(family))
        assert b"uavkernels" not in pickle.dumps(twin)
    assert results(model, images)[1] == 2
    assert results(copy.deepcopy(tiny(family)), images)[1] == 0


@pytest.mark.parametrize("family", WAYS)
@torch.no_grad()
def test_a_trace_holds_only_torchs_ops(family):
    traced = torch.jit.trace(patched_copy(family)[0], torch.rand(1, 3, 64, 64), check_trace=False)
    assert "uavkernels::" not in str(traced.inlined_graph)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(traced(images), tiny(family)(images))


@torch.no_grad()
def test_the_torchscript_exporter_takes_a_patched_rt_detr():
    file, images = io.BytesIO(), torch.rand(1, 3, 64, 64)
    torch.onnx.export(patched_copy("RTDetr")[0], (images,), file, input_names=["x"], dynamo=False)
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": images.numpy()})
    torch.testing.assert_close(torch.tensor(found), tiny("RTDetr")(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["DFine", "RTDetrV2"])
def test_nearest_pixel_sampling_is_left_alone(family):
    assert uavkernels.patch(copy.deepcopy(tiny(family, decoder_method="discrete"))) == {}


@torch.no_grad()
def test_a_later_change_of_the_method_is_obeyed():
    models, images = (
        [patched_copy("RTDetrV2")[0], copy.deepcopy(tiny("RTDetrV2"))],
        torch.rand(1, 3, 64, 64),
    )
    for model in models:
        for layer in model.model.decoder.layers:
            layer.encoder_attn.method = "discrete"
    assert torch.equal(models[0](images), models[1](images))


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def one_former_layer():
    """Returns a layer that calls a global function, with its arguments."""
    kind = modeling("oneformer").OneFormerPixelDecoderEncoderMultiscaleDeformableAttention
    tokens, shapes = torch.randn(2, 26, 16), [(4, 5), (2, 3)]
    arguments = {"hidden_states": tokens, "encoder_hidden_states": tokens}
    arguments |= {"spatial_shapes": torch.tensor(shapes), "spatial_shapes_list": shapes}
    return randomise(kind(16, 2, 2, 3)), arguments | {"reference_points": torch.rand(2, 26, 2, 2)}


@torch.no_grad()
def test_one_formers_layer_runs_our_op_eagerly_and_compiled():
    layer, arguments = one_former_layer()
    wanted, graphs = layer(**arguments), []
    assert uavkernels.patch(layer)
    with Recorder() as recorder:
        torch.testing.assert_close(layer(**arguments), wanted)
    assert len(recorder.calls) == 1
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(**arguments), wanted)
    assert "uavkernels.multi_scale_deformable_attention" in graphs[0].code


@pytest.mark.parametrize(
    "name", ["grounding_dino", "mm_grounding_dino", "omdet_turbo", "lw_detr", "rf_detr"]
)
def test_the_other_detectors_sampling(name):
    original, shapes = modeling(name).MultiScaleDeformableAttention(), [(4, 5), (2, 3)]
    value, locations = torch.randn(2, 26, 2, 8), torch.rand(2, 7, 2, 2, 3, 2)
    arguments = value, torch.tensor(shapes), shapes, None, locations, torch.rand(2, 7, 2, 2, 3), 64
    patched = copy.deepcopy(original)
    assert uavkernels.patch(patched)
    with Recorder() as recorder:
        torch.testing.assert_close(patched(*arguments), original(*arguments))
    assert len(recorder.calls) == 1
