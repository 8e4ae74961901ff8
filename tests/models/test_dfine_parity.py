"""AutoUAVFormer's decoder and its distribution losses against transformers' D-FINE."""

import re

import pytest
import torch
from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config
from transformers.loss.loss_d_fine import DFineLoss
from transformers.modeling_outputs import BaseModelOutput

from uavkernels.models import AutoUAVFormerConfig
from uavkernels.models.boxes import iou, to_corners
from uavkernels.models.decoders.denoising import make_denoising
from uavkernels.models.decoders.dfine import DFINEDecoder, edge_shifts
from uavkernels.models.losses.distributions import distillation_loss, fine_grained_loss

from ..helpers import randomise, renamed, some_targets

CONFIG = AutoUAVFormerConfig(num_classes=5, mask_border_anchors=True)

# Our names, rewritten in turn into theirs.
RENAMES = [
    (r"^layers", "decoder.layers"),
    (
        r"(box_head|edge_heads\.\d|position|feedforward|mlp)\.(\d)\.(?=[wb])",
        lambda m: f"{m[1]}.layers.{int(m[2]) // 2}.",
    ),
    (r"selection\.embed", "enc_output"),
    (r"selection\.class_head", "enc_score_head"),
    (r"selection\.box_head", "enc_bbox_head"),
    (r"^position", "decoder.query_pos_head"),
    (r"plain_box_head", "decoder.pre_bbox_head"),
    (r"class_heads", "decoder.class_embed"),
    (r"edge_heads", "decoder.bbox_embed"),
    (r"quality_heads\.(\d)\.mlp", r"decoder.lqe_layers.\1.reg_conf"),
    (r"label_embedding", "denoising_class_embed"),
    (r"self_attention\.(.)[a-z]+", r"self_attn.\1_proj"),
    (r"self_attention_norm", "self_attn_layer_norm"),
    (r"cross_attention_norm", "gateway.norm"),
    (r"gate\.0", "gateway.gate"),
    (r"cross_attention", "encoder_attn"),
    (r"feedforward_norm", "final_layer_norm"),
    (r"feedforward", "mlp"),
]


@pytest.fixture
def pair():
    ours = randomise(DFINEDecoder(CONFIG))
    ours.label_embedding.weight.data[-1] = 0
    config = DFineConfig(
        backbone_config=HGNetV2Config(out_indices=[2, 3, 4]),
        num_labels=5,
        decoder_layers=4,
        decoder_n_points=[3, 6, 3],
        tie_word_embeddings=False,
        attn_implementation="eager",
    )
    theirs = DFineForObjectDetection(config)
    state = {renamed(name, RENAMES): tensor for name, tensor in ours.state_dict().items()}
    missing, unexpected = theirs.model.load_state_dict(state, strict=False)
    assert not unexpected
    assert all(
        re.search("^backbone|^encoder|points_scale$|reg_scale$|up$", name) for name in missing
    )
    maps = [torch.randn(3, 256, 8 // step, 56 // step, dtype=torch.float64) for step in (1, 2, 4)]
    return ours.double(), theirs.double(), maps


def run_theirs(theirs, maps, labels=None):
    pixels = torch.zeros(3, 3, 64, 64, dtype=torch.float64)
    return theirs.model(
        pixels, encoder_outputs=BaseModelOutput(last_hidden_state=maps), labels=labels
    )


def assert_heads_agree(found, expected):
    close = {"rtol": 1e-4, "atol": 1e-4}  # Their anchors and noise are made in float32.
    torch.testing.assert_close(found.logits.transpose(0, 1), expected.intermediate_logits, **close)
    torch.testing.assert_close(
        found.boxes.transpose(0, 1), expected.intermediate_reference_points, **close
    )


def test_predictions_are_the_same(pair):
    ours, theirs, maps = pair
    with torch.no_grad():
        assert_heads_agree(ours.eval()(maps).heads, run_theirs(theirs.eval(), maps))


def test_every_training_head_and_gradient_is_the_same(pair):
    ours, theirs, maps = pair
    targets = some_targets(7, 0, 3)
    torch.manual_seed(1)
    denoising = make_denoising(targets, CONFIG)
    found = ours.train()(maps, denoising._replace(boxes=denoising.boxes.double()), True)
    torch.manual_seed(1)
    expected = run_theirs(
        theirs.train(), maps, [{"class_labels": k, "boxes": b} for k, b in targets]
    )
    assert len(found.heads.logits) == 5
    assert_heads_agree(found.heads, expected)

    sum(tensor.square().sum() for tensor in found.heads).backward()
    (
        expected.intermediate_logits.square().sum()
        + expected.intermediate_reference_points.square().sum()
    ).backward()
    for name, parameter in ours.named_parameters():
        if not name.startswith("selection"):
            wanted = theirs.model.get_parameter(renamed(name, RENAMES)).grad
            assert (parameter.grad - wanted).norm() <= 1e-2 * wanted.norm() + 1e-6, name


def test_both_distribution_losses_are_the_same():
    """Some true edges lie beyond the outermost bins."""
    logits, scores = 3 * torch.randn(2, 2, 9, 4, 33), torch.randn(2, 9, 5)
    reference, boxes = (0.3 + 0.3 * torch.rand(2, 9, 4) for _ in range(2))
    reference[0, 1, 2:] = 0.05
    queries, true = torch.tensor([1, 4, 7]), 0.3 + 0.3 * torch.rand(3, 4)
    outputs = {
        "pred_corners": logits[0].flatten(2),
        "teacher_corners": logits[1].flatten(2),
        "teacher_logits": scores,
        "ref_points": reference,
        "pred_boxes": boxes,
    }
    nothing = torch.zeros(0, dtype=torch.long)
    indices = [(queries, torch.arange(3)), (nothing, nothing)]
    expected = DFineLoss(DFineConfig()).loss_local(
        outputs, [{"boxes": true}, {"boxes": true[:0]}], indices, 1
    )

    quality = iou(to_corners(boxes[0, queries]), to_corners(true))
    shifts = edge_shifts(reference[0, queries], to_corners(true))
    torch.testing.assert_close(
        fine_grained_loss(logits[0, 0, queries], shifts, quality), expected["loss_fgl"]
    )
    matched = (0 * queries, 0 * queries, queries)
    torch.testing.assert_close(
        distillation_loss(logits, scores.amax(-1).sigmoid(), matched, quality), expected["loss_ddf"]
    )
