import copy

import pytest
import torch

import uavkernels
from uavkernels.errors import InputError
from uavkernels.models import Target, create_model
from uavkernels.models.networks.layers.reshaping import space_to_depth
from uavkernels.nn.convolution import FusedConv2d, FusedLinear

from ..helpers import TINY_MODEL, count, randomise, some_targets

# (HPFNet, MultiScaleNet, PACST): the paper's millions of fused parameters, for 10 classes.
TABLE_1 = {
    (False, False, False): 19.88,
    (True, False, False): 13.54,
    (False, True, False): 20.72,
    (False, False, True): 20.46,
    (True, True, False): 14.65,
    (True, False, True): 14.12,
    (False, True, True): 21.3,
    (True, True, True): 15.24,
}


def switched(name, row, **options):
    switches = dict(zip(("hpfnet", "multiscalenet", "pacst"), row, strict=True))
    return create_model(name, num_classes=10, **switches, **options)


def tiny(**options):
    return randomise(create_model("hsf-detr-nano", **{"num_classes": 3, **TINY_MODEL, **options}))


@pytest.mark.parametrize("row", TABLE_1)
def test_fused_counts_are_the_papers(row):
    assert count(switched("hsf-detr", row).fuse()) == pytest.approx(1e6 * TABLE_1[row], rel=0.005)


def test_all_switches_off_is_the_baseline():
    off = switched("hsf-detr", (False, False, False), box_loss="giou")
    assert off.config == create_model("rt-detr-r18", num_classes=10).config


def test_the_nano_model_has_every_module_of_its_parent():
    nano, full = (
        {type(m) for m in create_model(name).fuse().modules()}
        for name in ("hsf-detr-nano", "hsf-detr")
    )
    assert nano == full


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(("hsf-detr-nano", row) for row in TABLE_1 if sum(row) != 2),
        *(
            pytest.param("hsf-detr-nano", row, marks=pytest.mark.slow)
            for row in TABLE_1
            if sum(row) == 2
        ),
        pytest.param("hsf-detr", (True,) * 3, marks=pytest.mark.slow),
    ],
)
def test_fuse_changes_no_output(name, row):
    """In float64, where rounding cannot reorder the queries."""
    model = randomise(switched(name, row).double()).eval()
    images = torch.rand(1, 3, 64, 96, dtype=torch.float64)
    with torch.no_grad():
        before = model(images)
        assert model.fuse() is model
        torch.testing.assert_close(model(images), before, rtol=0, atol=1e-9)
        torch.testing.assert_close(model.fuse()(images), before, rtol=0, atol=1e-9)
    # Only SCD's two remain, which follow no convolution.
    assert sum(isinstance(m, torch.nn.BatchNorm2d) for m in model.modules()) == 2 * row[1]


def test_fuse_replaces_modules_and_draws_no_random_numbers():
    model = tiny()
    classes, state = {module: type(module) for module in model.modules()}, torch.get_rng_state()
    model.fuse()
    assert all(type(module) is kind for module, kind in classes.items())
    assert {FusedConv2d, FusedLinear} <= {type(module) for module in model.modules()}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_fused_kernels_agree_with_the_unfused_reference():
    model, images = tiny().eval(), torch.rand(2, 3, 96, 64)
    with uavkernels.backend("reference"):
        expected = model(images)
    with uavkernels.backend("cpu"):
        torch.testing.assert_close(model.fuse()(images), expected, rtol=1e-4, atol=1e-4)


def test_training_gradients_agree_between_back_ends():
    model, images, targets = tiny(), torch.rand(2, 3, 96, 128), some_targets(2, 3)
    gradients = []
    for name in ("cpu", "reference"):
        with uavkernels.backend(name):
            loss = sum(model(images, targets).values())
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
        )
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[1].norm()


@pytest.mark.parametrize(
    ("size", "queries"), [((96, 160), 70), ((100, 150), 70), ((33, 200), 70), ((1, 1), 21)]
)
def test_any_input_size(size, queries):
    out = tiny(num_queries=70).eval()(torch.rand(2, 3, *size))
    assert (out.logits.shape, out.boxes.shape) == ((2, queries, 3), (2, queries, 4))
    assert out.boxes.isfinite().all()


def test_padding_leaves_boxes_on_the_same_pixels():
    model, images = tiny().eval(), torch.rand(1, 3, 100, 150)
    padded = model(torch.nn.functional.pad(images, (0, 10, 0, 28)))
    torch.testing.assert_close(
        model(images).boxes * torch.tensor([150, 100] * 2),
        padded.boxes * torch.tensor([160, 128] * 2),
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"mpc_steps": steps} for steps in (2, 4, 5)),
        *({"box_loss": loss} for loss in ("giou", "mpdiou")),
        {"points": (3, 6, 3), "denoising_queries": 20, "dense_matches": 0, "class_loss": "vfl"},
    ],
)
def test_every_parameter_learns_under_each_option(options):
    model = tiny(**options)
    sum(model(torch.rand(2, 3, 100, 70), some_targets(3, 0)).values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("dense_matches", [0, 4])
def test_a_batch_with_no_objects_teaches_background(dense_matches):
    model = tiny(denoising_queries=10, dense_matches=dense_matches)
    losses = model(torch.rand(2, 3, 64, 64), some_targets(0, 0))
    assert losses["l1"] == losses["overlap"] == 0
    sum(losses.values()).backward()
    assert (model.decoder.class_heads[-1].bias.grad > 0).all()


def test_boxes_stay_float32_under_autocast():
    model, images = tiny(denoising_queries=10), torch.rand(2, 3, 64, 64)
    speck = Target(torch.tensor([0]), torch.tensor([[0.98, 0.5, 2 / 64, 2 / 64]]))
    with torch.autocast("cpu", torch.bfloat16):
        losses, out = model(images, [speck, speck]), model.eval()(images)
    assert {out.boxes.dtype, *(loss.dtype for loss in losses.values())} == {torch.float32}
    assert all(loss.isfinite() for loss in losses.values())
    assert not torch.equal(out.boxes, out.boxes.bfloat16().float())


def test_boxes_stay_float32_in_a_bfloat16_model():
    out = tiny().fuse().bfloat16()(torch.rand(1, 3, 64, 64).bfloat16())
    assert (out.logits.dtype, out.boxes.dtype) == (torch.bfloat16, torch.float32)


def test_the_model_compiles_as_one_graph():
    model, images = tiny().fuse(), torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(images), model(images))


def test_space_to_depth_order():
    x = torch.randn(2, 3, 4, 6)
    phases = [x[..., row::2, column::2] for row, column in [(0, 0), (1, 0), (0, 1), (1, 1)]]
    assert torch.equal(space_to_depth(x), torch.cat(phases, 1))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo", {}, "no model 'yolo'"),
        ("hsf-detr", {"querys": 1}, "no option 'querys'"),
        ("hsf-detr", {"num_classes": 0}, "num_classes"),
        ("hsf-detr", {"box_loss": "ciou"}, "box_loss"),
        ("hsf-detr", {"heads": 7}, "heads"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, **options)


def test_bad_calls_are_explained():
    with pytest.raises(ValueError, match="images must be floats"):
        tiny()(torch.zeros(1, 3, 64, 64, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="fused"):
        tiny().fuse()(torch.rand(1, 3, 64, 64), some_targets(1))
