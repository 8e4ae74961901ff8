"""AutoUAVFormer's decoder and its distribution losses against transformers' D-FINE."""

import numpy as np
import pytest
import torch
from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config
from transformers.loss.loss_d_fine import DFineLoss
from transformers.modeling_outputs import BaseModelOutput

from uavkernels.models import AutoUAVFormerConfig
from uavkernels.models.networks.boxes import iou, to_corners
from uavkernels.models.networks.decoders.denoising import make_denoising
from uavkernels.models.networks.decoders.dfine import DFINEDecoder, edge_shifts
from uavkernels.models.networks.losses.distributions import (
    distillation_loss,
    distillation_shares,
    fine_grained_loss,
)
from uavkernels.models.networks.structures import join_targets
from uavkernels.models.tensor_file import under
from uavkernels.models.training.finetuning.transformers_names import DFINE_DECODER, convert

from ..helpers import randomise, some_targets

CONFIG = AutoUAVFormerConfig(num_classes=5, mask_border_anchors=True)


def by_our_names(theirs):
    """Their decoder's own tensors."""
    tensors = convert(theirs.model.state_dict(keep_vars=True), None, DFINE_DECODER)
    return under("decoder.", tensors)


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
    assert by_our_names(theirs).keys() == ours.state_dict().keys()
    for name, tensor in by_our_names(theirs).items():
        tensor.data.copy_(ours.state_dict()[name])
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
    denoising = make_denoising(join_targets(targets), CONFIG)
    noisy = denoising.queries
    found = ours.train()(maps, noisy._replace(boxes=noisy.boxes.double()), True)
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
    their_tensors = by_our_names(theirs)
    for name, parameter in ours.named_parameters():
        if not name.startswith("selection"):
            wanted = their_tensors[name].grad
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
    shares = torch.tensor(distillation_shares(np.isin(np.arange(18), queries).reshape(1, 2, 9)))
    confidence = scores.amax(-1).sigmoid().flatten()
    found = distillation_loss(logits.flatten(1, 2), confidence, queries, quality, shares.flatten(1))
    torch.testing.assert_close(found.float(), expected["loss_ddf"])
