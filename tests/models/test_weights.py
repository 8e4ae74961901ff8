import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

from uavkernels import patch
from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.models import Detector, create_model, export
from uavkernels.models.catalog import preset
from uavkernels.models.weights import inference_for
from uavkernels.runtime import InferenceSettings

from ..helpers import LEAN, TINY_AUTOUAVFORMER, TINY_MODEL, randomise

CLASSES = (Category(7, "vélo"), Category(90, "car"))
INFERENCE = InferenceSettings(
    size=(96, 160),
    tiled=True,
    scale=0.5,
    duplicate_iou=0.6,
    threshold=0.0,
    any_size=True,
    object_side=70,
)


def make_detector(fused=False):
    model = randomise(
        create_model("hsf-detr-nano", num_classes=2, denoising_queries=4, **TINY_MODEL)
    )
    return Detector(model.fuse() if fused else model, CLASSES, INFERENCE)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    make_detector().save(path := tmp_path_factory.mktemp("weights") / "w.safetensors")
    return path


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copyfile(original, tmp_path / original.name)


@pytest.mark.parametrize("fused", [False, True])
def test_the_file_alone_gives_the_same_detector(tmp_path, fused):
    detector, path = make_detector(fused), tmp_path / "w.safetensors"
    detector.save(path)
    random_state = torch.get_rng_state()
    loaded = Detector.load(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (loaded.classes, loaded.inference) == (CLASSES, INFERENCE)
    image = np.random.default_rng(0).integers(0, 256, (210, 330, 3), dtype=np.uint8)
    assert loaded.predict(image) == detector.predict(image)
    assert loaded.predict(image)[0].detections


def test_a_full_disk_leaves_the_old_file_whole(saved, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*w\.safetensors"):
        make_detector().save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def rewrite(path, version="1", tensors=None, **config):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["uavkernels"])
    description["config"] |= config
    header = {"format_version": version, "uavkernels": json.dumps(description)}
    state = safetensors.torch.load(path.read_bytes()) | (tensors or {})
    path.write_bytes(safetensors.torch.save(state, header))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no such weights file"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut off"),
        (lambda path: torch.save({"a": 1}, path), "not a safetensors file"),
        (
            lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path),
            "not a uavkernels weights file",
        ),
        (lambda path: rewrite(path, version="2"), "format version 2.*upgrade"),
        (lambda path: rewrite(path, decoder_layers=10**9), "damaged header.*decoder_layers"),
        (lambda path: rewrite(path, later_option=1), "later_option; upgrade"),
        (lambda path: rewrite(path, family="later"), "family; upgrade"),
        (lambda path: rewrite(path, num_classes=3), "2 names for 3 classes"),
        (lambda path: rewrite(path, width=8192), "does not fit"),
        (lambda path: rewrite(path, tensors={"extra": torch.ones(1)}), "tensor extra"),
        (lambda path: rewrite(path, tensors={"pacst.dfaf.gamma": torch.tensor(torch.nan)}), "NaN"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(saved, spoil, message):
    spoil(saved)
    with pytest.raises(InputError, match=rf"w\.safetensors.*{message}"):
        Detector.load(saved)


def test_a_file_of_format_version_1_gives_what_it_gave_in_the_release_that_wrote_it():
    detector = Detector.load(Path(__file__).with_name("format-1.safetensors"), "cpu")
    assert detector.classes == CLASSES
    assert detector.inference == InferenceSettings(
        size=(64, 96), tiled=True, scale=0.5, duplicate_iou=0.55, threshold=0.005
    )
    image = np.tensordot([3, 5, 80], np.indices((100, 150, 3)), 1).astype(np.uint8)
    found = [(d.category_id, d.score, *d.box) for d in detector.predict(image)[0].detections]
    expected = [
        (90, 0.01199, 113.413, 14.554, 137.692, 17.383),
        (90, 0.0119, 79.502, 14.828, 104.683, 17.643),
    ]
    np.testing.assert_allclose(found[:2], expected, rtol=1e-3)


def tiny(name="hsf-detr-nano", **options):
    sizes = TINY_MODEL if name == "hsf-detr-nano" else TINY_AUTOUAVFORMER
    return randomise(create_model(name, num_classes=2, **sizes, **options))


@pytest.mark.parametrize(
    ("matches", "given", "expected"),
    [
        (3, None, 0.55),
        (3, InferenceSettings(size=64), 0.55),
        (3, InferenceSettings(duplicate_iou=None), None),
        (1, None, None),
    ],
)
def test_a_model_that_proposes_duplicates_is_saved_with_their_suppression(
    tmp_path, matches, given, expected
):
    model = tiny(matches_per_object=matches, local=False, **LEAN)
    Detector(model, CLASSES, given).save(tmp_path / "w")
    assert Detector.load(tmp_path / "w").inference.duplicate_iou == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ((192, 192), True, True, 128)),
        ({"threshold": 0.2}, ((192, 192), True, True, 128)),
        ({"size": 96, "tiled": True}, ((96, 96), True, True, 64)),
        ({"tiled": True, "any_size": False, "object_side": None}, ((192, 192), True, False, None)),
        ({"size": 320}, ((320, 320), False, False, None)),
    ],
)
def test_a_local_model_gets_fitted_tiles_unless_the_settings_say_otherwise(given, expected):
    config = preset("hsf-detr-nano").config.replace(local=True, matches_per_object=1)
    found = inference_for(config, InferenceSettings(**given))
    assert (found.size, found.tiled, found.any_size, found.object_side) == expected
    assert found.duplicate_iou == 0.55


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda m: setattr(m.backbone.stem, "activation", nn.ReLU()), "activation is a ReLU, not"),
        (lambda m: setattr(m.backbone.stem, "norm", nn.GroupNorm(2, 8)), "norm is a GroupNorm"),
        (lambda m: setattr(m.backbone.stem.conv, "padding_mode", "reflect"), "padding_mode is"),
        (lambda m: setattr(m.backbone.stem.norm, "eps", 0.5), "eps is 0.5"),
        (lambda m: setattr(m.lateral4.conv, "forward", torch.relu), "another forward"),
        (lambda m: m.lateral5.append(nn.Tanh()), "lateral5.2 was added"),
        (lambda m: setattr(m.lateral4.conv, "bias", nn.Parameter(torch.ones(32))), "conv.bias"),
        (lambda m: setattr(m.fuse().lateral4, "activation", nn.Tanh()), "activation is a Tanh"),
        (lambda m: m.lateral4.conv.weight.data.fill_(torch.nan), "NaN"),
    ],
)
def test_a_model_that_would_not_load_as_it_is_is_not_saved(tmp_path, alter, message):
    model = tiny()
    alter(model)
    with pytest.raises(InputError, match=message):
        Detector(model, CLASSES).save(tmp_path / "w")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["hsf-detr-nano", "autouavformer-nano"])
def test_changes_that_alter_no_prediction_do_not_stop_a_save(tmp_path, name):
    detector = Detector(tiny(name), CLASSES, INFERENCE)
    image = np.random.default_rng(0).integers(0, 256, (90, 130, 3), dtype=np.uint8)
    for change in (patch, nn.Module.train, lambda model: model.fuse(), patch):
        change(detector.model)
        detector.save(tmp_path / "w")
        assert Detector.load(tmp_path / "w").predict(image) == detector.predict(image)


def test_a_change_that_the_detector_does_not_predict_with_is_neither_saved_nor_exported(saved):
    detector, before = Detector.load(saved), saved.read_bytes()
    detector.model.lateral4.conv.weight.data *= 1.01
    for write in (detector.save, lambda path: export(detector, path.with_suffix(".onnx"))):
        with pytest.raises(InputError, match="changed after this detector was made"):
            write(saved)
    assert saved.read_bytes() == before
    with pytest.raises(AttributeError):
        detector.model = tiny()
    Detector(detector.model, detector.classes, detector.inference).save(saved)
    torch.testing.assert_close(Detector.load(saved).model.state_dict(), detector.model.state_dict())
