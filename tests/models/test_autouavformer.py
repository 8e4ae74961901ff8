import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

from uavkernels.errors import InputError
from uavkernels.models import Detector, Recipe, Target, create_model, train
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.training.stepper import Stepper, make_optimizers
from uavkernels.runtime import InferenceSettings

from ..helpers import TINY_AUTOUAVFORMER, count, randomise, some_targets

ABLATIONS = [
    {},
    {"mkcd": False},
    {"mkcd_centre": 3},
    {"mkcd_centre": 5},
    {"mkcd_kernels": 3},
    {"mkcd_kernels": (3, 5, 7, 9), "architecture": "{2; 5,1; 4,1; 44; 2}"},
    {"denoising_queries": 10, "dense_matches": 0, "matches_per_object": 1, "class_loss": "vfl"},
]


def tiny(**options):
    return randomise(
        create_model("autouavformer-nano", num_classes=3, **TINY_AUTOUAVFORMER | options)
    )


def test_the_parts_have_the_sizes_of_their_published_sources():
    model = create_model("autouavformer", num_classes=1)
    millions = {name: round(count(part) / 1e6, 2) for name, part in model.named_children()}
    assert millions == {
        "backbone": 6.03,
        "projections": 0.69,
        "encoder": 4.31,
        "neck": 2.70,
        "decoder": 5.64,
        "sr": 2.10,
    }


@pytest.mark.parametrize(("name", "layers"), [("", 4.08), ("-detfly", 8.63), ("-swarm", 2.90)])
def test_the_presets_are_the_papers_architectures(name, layers):
    assert round(count(create_model(f"autouavformer{name}").encoder.layers) / 1e6, 2) == layers


@pytest.mark.parametrize("options", ABLATIONS)
def test_every_parameter_learns_from_all_six_losses(options):
    model = tiny(**options)
    large = Target(torch.tensor([0, 2]), torch.tensor([[0.5, 0.5, 0.9, 0.9], [0.3, 0.6, 0.5, 0.4]]))
    losses = model(torch.rand(2, 3, 100, 70), [large, *some_targets(0)])
    assert list(losses) == ["class", "l1", "overlap", "fgl", "ddf", "sr"]
    assert all(loss > 0 for loss in losses.values())
    sum(losses.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("options", ABLATIONS)
def test_fuse_changes_no_output(options):
    model, images = tiny(**options).double().eval(), torch.rand(2, 3, 96, 64, dtype=torch.float64)
    before = model(images)
    torch.testing.assert_close(model.fuse()(images), before, rtol=0, atol=1e-9)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    assert model.sr is None


@pytest.mark.parametrize("zero_pad_stem", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
def test_fuse_changes_no_map_of_a_backbone_with_affine_blocks(zero_pad_stem, tracked):
    model = tiny(backbone="hgnetv2_b0", zero_pad_stem=zero_pad_stem).double().eval()
    model.backbone.network.stem.stem1.lab.bias.data.fill_(-1)  # So that the padding matters.
    images = torch.rand(2, 3, 96, 64, dtype=torch.float64)
    before = model.backbone(images)
    with torch.set_grad_enabled(tracked):
        after = model.fuse().backbone(images)
    torch.testing.assert_close(after, before, rtol=0, atol=1e-9)
    assert not tracked or torch.autograd.grad(after[-1].sum(), list(model.backbone.parameters()))


def test_the_full_model_takes_a_step_and_predicts():
    stepper = Stepper(create_model("autouavformer", num_classes=3), Recipe())
    assert stepper.step(torch.rand(2, 3, 160, 192), some_targets(2, 1), 1e-4)
    assert stepper.average.fuse()(torch.rand(1, 3, 160, 192)).boxes.shape == (1, 300, 4)


def test_a_batch_with_no_objects_has_finite_losses():
    losses = tiny(dense_matches=0)(torch.rand(2, 3, 64, 64), some_targets(0, 0))
    assert losses["class"] > 0
    assert losses["fgl"] == 0
    assert sum(losses.values()).isfinite()


def test_boxes_and_losses_stay_float32_under_autocast():
    model, images = tiny(), torch.rand(2, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        losses, out = model(images, some_targets(2, 1)), model.eval()(images)
    assert {out.boxes.dtype, *(loss.dtype for loss in losses.values())} == {torch.float32}


def test_the_sr_branch_teaches_the_backbone_alone_by_its_weight():
    images, targets, losses = torch.rand(2, 3, 64, 64), some_targets(1, 1), []
    for weight in (1, 3):
        torch.manual_seed(0)
        model = tiny(sr_weight=weight)
        losses.append(model(images, targets)["sr"])
    torch.testing.assert_close(losses[1], 3 * losses[0])
    losses[1].backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {
        "backbone",
        "sr",
    }
    assert "sr" not in tiny(sr_weight=0)(images, targets)


@pytest.mark.parametrize("fused", [False, True])
def test_saved_weights_hold_no_sr_tensor_and_predict_the_same(tmp_path, fused):
    model = tiny().fuse() if fused else tiny()
    detector = Detector(model, ["a", "b", "c"], InferenceSettings(size=64, threshold=0))
    detector.save(tmp_path / "w.safetensors")
    assert not any(name.startswith("sr") for name in load_file(tmp_path / "w.safetensors"))
    assert (model.sr is None) == fused
    image = np.random.default_rng(0).integers(0, 256, (70, 90, 3), dtype=np.uint8)
    assert Detector.load(tmp_path / "w.safetensors").predict(image) == detector.predict(image)


def test_the_nano_model_trains_from_the_top(dataset, tmp_path):
    options = {"size": 64, "batch_size": 2, "epochs": 1, "progress": False, **TINY_AUTOUAVFORMER}
    weights = train(dataset, "autouavformer-nano", tmp_path / "run", **options).weights
    assert Detector.load(weights).model.sr is None


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_050", "convnext_atto"])
def test_other_timm_backbones_give_timms_own_maps(backbone):
    ours = create_model("autouavformer-nano", backbone=backbone).backbone.eval()
    theirs = timm.create_model(backbone, features_only=True).eval()
    theirs.load_state_dict(ours.network.state_dict())
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(ours(images), theirs(images)[-3:], rtol=1e-3, atol=1e-4)


def test_a_pretrained_backbone_keeps_its_scaling_and_learns_more_slowly(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, _=False, **options: create(name, **options)
    )
    model = create_model("autouavformer-nano", backbone="resnet18.a1_in1k", pretrained=True)
    assert model.state_dict()["backbone.mean"].tolist() == pytest.approx([0.485, 0.456, 0.406])
    (optimizer,) = make_optimizers(model, Recipe())
    slow = {
        p for group in optimizer.param_groups if group["rate_share"] == 0.1 for p in group["params"]
    }
    assert slow == set(model.backbone.parameters())


def test_pretrained_weights_that_cannot_be_had_are_an_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(InputError, match=r"resnet18.* could not be had: no network"):
        create_model("autouavformer-nano", backbone="resnet18", pretrained=True)
    for name in ("autouavformer-nano", "hsf-detr-nano"):
        with pytest.raises(InputError, match="no pretrained weights"):
            create_model(name, pretrained=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet1"}, "timm has no backbone"),
        ({"backbone": "resnet18.nonsense"}, "resnet18.nonsense"),
        ({"backbone": "local-dir:somewhere"}, "backbone: String should match"),
        ({"mkcd_kernels": (3, 4)}, "odd"),
        ({"architecture": "deep"}, "not of the form"),
        ({"architecture": "{2; 1; 1; 64; 1}"}, "one MLP ratio for each"),
        ({"architecture": "{1; 1; 3; 64; 1}"}, "divides the width"),
        ({"architecture": "{1; 1; 0; 64; 1}"}, "from 1 to 64"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        create_model("autouavformer-nano", **options)


def test_an_architecture_reads_back_as_it_is_written():
    text = "{2; 5,1; 4,1; 352; 2}"
    assert Architecture.parse(text) == Architecture((5, 1), (4, 1), 352, 2)
    assert str(Architecture.parse(text)) == text
