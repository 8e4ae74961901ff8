import json
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

from uavkernels import ops
from uavkernels.errors import DriftError, InputError
from uavkernels.models import Detector, create_model, evaluate, export
from uavkernels.models.networks.base import DetectionModel
from uavkernels.ops.fft_attention import by_matrices
from uavkernels.runtime import InferenceSettings
from uavkernels.runtime.onnx_runner import OnnxRunner

from ..helpers import TINY_AUTOUAVFORMER, TINY_MODEL, randomise

CLASSES = ["car", "truck", "person"]
TINY = {"hsf-detr-nano": TINY_MODEL, "autouavformer-nano": TINY_AUTOUAVFORMER}


def make_detector(name, size, **options):
    model = randomise(create_model(name, num_classes=3, **options))
    return Detector(
        model, CLASSES, InferenceSettings(size=size, threshold=0), trained_on=["0123456789abcdef"]
    )


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("hsf-detr-nano", (100, 150)),
        ("autouavformer-nano", (96, 160)),
        *(
            pytest.param(name, 640, marks=pytest.mark.slow)
            for name in ("hsf-detr", "autouavformer")
        ),
    ],
)
def test_an_export_is_standard_and_predicts_as_pytorch_does(dataset, tmp_path, name, size):
    detector = make_detector(name, size, **TINY.get(name, {}))
    detector.save(tmp_path / "best.safetensors")
    fuse = DetectionModel.fuse
    with mock.patch.object(DetectionModel, "fuse", autospec=True, side_effect=fuse) as counted:
        path = export(tmp_path, tmp_path / "new" / "model.onnx").path
    assert counted.call_count == 1
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    kinds = {node.op_type for node in model.graph.node}
    assert {node.domain for node in model.graph.node} == {""}
    assert (model.opset_import[0].version >= 17, list(model.functions)) == (True, [])
    assert ("LayerNormalization" in kinds, "DFT" in kinds) == (True, False)
    assert json.loads({p.key: p.value for p in model.metadata_props}["class_names"]) == CLASSES
    assert b"site-packages" not in path.read_bytes()

    (expected, _), scores = detector.predict(dataset / "val"), evaluate(dataset, detector)
    for batch in (1, 3):
        exported = Detector.load(path, batch_size=batch)
        assert (exported.classes, exported.inference) == (detector.classes, detector.inference)
        assert exported.trained_on == detector.trained_on
        assert evaluate(dataset, exported).ap == pytest.approx(scores.ap, abs=0.002)
        found = exported.predict([dataset / "val"] * 2)[2]
        rows = ([(d.score, *d.box) for d in r.detections[:5]] for r in (found, expected))
        np.testing.assert_allclose(*rows, atol=0.02)
    assert expected.detections
    for refused in (lambda: exported.save(tmp_path / "w"), lambda: export(path, path)):
        with pytest.raises(InputError, match="the weights that"):
            refused()


@pytest.mark.parametrize(
    "name", ["autouavformer-nano", pytest.param("hsf-detr-nano", marks=pytest.mark.slow)]
)
def test_a_local_model_is_exported_for_any_size(tmp_path, name):
    model = randomise(create_model(name, num_classes=3, local=True, **TINY[name]))
    detector = Detector(model, CLASSES, InferenceSettings(threshold=0))
    exported = Detector.load(export(detector, tmp_path / "model.onnx").path)
    assert exported.inference == detector.inference
    random = np.random.default_rng(0)
    for size in [(192, 192), (200, 330), (736, 224)]:
        pixels = random.integers(256, size=(1, *size, 3), dtype=np.uint8)
        found, expected = (np.concatenate(d.runner(pixels), 2)[0] for d in (exported, detector))
        assert found.shape == expected.shape
        assert np.quantile(np.abs(found[:, None] - expected).max(2).min(1), 0.9) < 1e-3
    with pytest.raises(InputError, match=r"model\.onnx takes tiles from 192x192 on"):
        Detector.load(tmp_path / "model.onnx", tile=96).predict(pixels)


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_drift_fails_the_export_and_writes_nothing(tmp_path, monkeypatch, error):
    """The last place of the batch alone is wrong."""
    detector = make_detector("hsf-detr-nano", 64, **TINY_MODEL)

    class Program:
        model = type(
            "Model", (), {"graph": type("Graph", (), {"all_nodes": list}), "metadata_props": {}}
        )
        model_proto = onnx.ModelProto()

    def drifting(_, images):
        logits, boxes = detector.runner(images)
        boxes[2:, 0, 0] += error
        return logits, boxes

    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: Program)
    monkeypatch.setattr(OnnxRunner, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(OnnxRunner, "__call__", drifting)
    with pytest.raises(DriftError, match="was not written"):
        export(detector, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mask", [(1, 3, 1, 1), (2, 3, 17, 22), (1, 1, 17, 1)])
def test_the_transform_by_matrices_is_the_op(mask):
    x, value, weight, alpha, beta = map(torch.randn, [(2, 3, 17, 22)] * 2 + [mask, 3, 3])
    torch.testing.assert_close(
        by_matrices.fft_channel_attention(x, weight, alpha, beta, value),
        ops.fft_channel_attention(x, weight, alpha, beta, value=value),
    )


def test_a_bad_onnx_file_is_named_with_the_cause(tmp_path):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "other", [x], [y])
    foreign = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    )
    for content, message in [
        (b"", "cut off"),
        (foreign.SerializeToString()[:-9], "cut off"),
        (foreign.SerializeToString(), "not a uavkernels ONNX file"),
    ]:
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(InputError, match=rf"a\.onnx is .*{message}"):
            Detector.load(tmp_path / "a.onnx")


def test_a_chosen_tile_asks_for_fixed_sides(tmp_path, monkeypatch):
    def stop_with(_, settings):
        raise KeyError(settings.size, settings.any_size, settings.tile)

    monkeypatch.setattr("uavkernels.models.deploy.exporting._trace", stop_with)
    with pytest.raises(KeyError) as stopped:
        export(Detector.load("starter", "cpu", tile=320), tmp_path / "model.onnx")
    assert stopped.value.args == ((320, 320), False, None)
