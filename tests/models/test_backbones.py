"""The backbones that may take the place of a detector's own."""

import json

import pytest
import safetensors.torch
import torch

from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.experiments.run_file import with_implied
from uavkernels.models import Detector, create_model
from uavkernels.models.networks.backbones.cswin import StripeAttention
from uavkernels.models.networks.backbones.timm_backbone import TimmBackbone
from uavkernels.models.networks.hsf_detr import RIVAL_BACKBONES
from uavkernels.models.tensor_file import write_tensors
from uavkernels.models.weights import describe, load_weights
from uavkernels.runtime import InferenceSettings

from ..helpers import LEAN_MODEL, count, randomise

STRIDES = (4, 8, 16, 32)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "sees_all"),
    [
        ("test_vit", True),  # One stride.
        ("test_maxvit", False),  # One input size.
        pytest.param("vit_small_patch14_dinov2", True, marks=SLOW),
        pytest.param("swin_tiny_patch4_window7_224", True, marks=SLOW),
    ],
)
@torch.no_grad()
def test_a_transformer_gives_every_stride_at_any_size(name, sees_all):
    backbone = TimmBackbone(name, pretrained=False, strides=STRIDES).eval()
    images = torch.rand(2, 3, 64, 256)
    maps = backbone(images)
    shapes = [(2, c, 64 // s, 256 // s) for c, s in zip(backbone.widths, STRIDES, strict=True)]
    assert [level.shape for level in maps] == shapes
    # Windows go back to their own places, in their own images.
    images[1, ..., 160:] = 0
    changed = [(new != old).any(1).any(1) for new, old in zip(backbone(images), maps, strict=True)]
    assert not changed[-1][0].any()
    assert changed[-1][1, 5:].all()
    assert changed[-1][1, :5].any() == sees_all


@pytest.mark.parametrize("name", ["dla46_c", pytest.param("tresnet_m", marks=SLOW)])
@torch.no_grad()
def test_where_timm_counts_maps_from_one_only_released_weights_keep_the_finer_maps(name, tmp_path):
    def strides(model):
        return [64 // level.shape[2] for level in model.eval().backbone(torch.rand(1, 3, 64, 64))]

    options = {"num_classes": 1, "backbone": name}
    assert strides(create_model("autouavformer-nano", **options)) == [8, 16, 32]

    model = create_model("autouavformer-nano", fine_maps=True, sr_weight=0, **options)
    card = describe(model, [Category(1, "car")], InferenceSettings())
    del card.config["fine_maps"]
    write_tensors(tmp_path / "released.safetensors", model.state_dict(), card)
    assert strides(load_weights(tmp_path / "released.safetensors")[0]) == [4, 8, 16]
    assert with_implied(card.config)["fine_maps"]
    assert not with_implied(card.config | {"fine_maps": False})["fine_maps"]
    assert not with_implied(card.config | {"backbone": "hgnetv2_b2"})["fine_maps"]


@pytest.mark.parametrize("name", RIVAL_BACKBONES)
def test_our_own_have_no_pretrained_weights(name):
    with pytest.raises(InputError, match="no pretrained weights"):
        create_model("hsf-detr-nano", backbone=name, pretrained=True)


@SLOW
@pytest.mark.parametrize("name", [*RIVAL_BACKBONES, "test_vit", "test_maxvit", "efficientvit_m0"])
def test_another_backbone_is_saved_and_predicts_by_either_runner(name, tmp_path):
    model = create_model("hsf-detr-nano", num_classes=1, backbone=name, **LEAN_MODEL)
    for part in model.children():
        if part is not model.backbone:
            randomise(part)
    detector = Detector(model, ["car"], InferenceSettings(size=96), runner="torch")
    detector.save(tmp_path / "w.safetensors")
    pixels = torch.randint(256, (1, 96, 96, 3), dtype=torch.uint8).numpy()
    expected, loaded = detector.runner(pixels), Detector.load(tmp_path / "w.safetensors")
    for _ in range(3):
        torch.testing.assert_close(
            *(sorted(own.logits.ravel().tolist()) for own in (loaded.runner(pixels), expected)),
            rtol=0,
            atol=2e-3,
        )


@torch.no_grad()
def test_stripes_attend_only_within_themselves():
    attention, qkv = StripeAttention(32, rows=2), torch.randn(1, 5, 6, 96)
    before = attention(qkv)
    qkv[0, 2, 0] += 1
    assert (attention(qkv) != before).any(3)[0].all(1).tolist() == [0, 0, 1, 1, 0]
    assert torch.equal(attention(qkv)[:, [0, 1, 4]], before[:, [0, 1, 4]])


def test_the_nano_baseline_has_a_backbone_of_its_own_size():
    full, baseline = (create_model("hsf-detr-nano", hpfnet=own) for own in (True, False))
    assert count(baseline.backbone) == pytest.approx(count(full.backbone), rel=0.02)


@SLOW
def test_weights_from_before_the_resnet_had_widths_keep_the_full_ones(tmp_path):
    path, full = tmp_path / "w.safetensors", {"resnet_widths": (64, 128, 256, 512)}
    model = create_model("hsf-detr-nano", num_classes=1, hpfnet=False, **full, **LEAN_MODEL)
    card = {"classes": [[0, "car"]], "fused": False, "inference": {}}
    later = {"backbone", "attention_step", "resnet_widths"}
    card["config"] = model.config.model_dump(mode="json", exclude=later)
    tensors = {name: own.contiguous() for name, own in model.state_dict().items()}
    metadata = {"format_version": "1", "uavkernels": json.dumps(card)}
    safetensors.torch.save_file(tensors, path, metadata)
    assert load_weights(path)[0].config == model.config


def test_attention_stands_before_a_step_that_exists():
    with pytest.raises(InputError, match=r"attention_step \(4\) must be at most mpc_steps \(3\)"):
        create_model("hsf-detr-nano", attention_step=4)
