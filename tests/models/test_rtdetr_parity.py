"""The `rt-detr-r18` decoder and its losses against transformers' RT-DETR."""

import pytest
import torch
from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig
from transformers.modeling_outputs import BaseModelOutput

from uavkernels.models import Target, create_model
from uavkernels.models.networks.decoders.denoising import make_denoising
from uavkernels.models.networks.losses.criterion import detection_losses
from uavkernels.models.networks.structures import join_targets
from uavkernels.models.tensor_file import under
from uavkernels.models.training.finetuning.transformers_names import RTDETR_DECODER, convert

from ..helpers import randomise


def by_our_names(theirs):
    """Their decoder's own tensors."""
    tensors = convert(theirs.model.state_dict(keep_vars=True), None, RTDETR_DECODER)
    return under("decoder.", tensors)


@pytest.fixture
def pair():
    """Our decoder and their model with the same weights, and the maps that both decode."""
    model = create_model("rt-detr-r18", num_classes=5, mask_border_anchors=True, norm_eps=1e-5)
    ours = randomise(model.decoder)
    ours.label_embedding.weight.data[-1] = 0
    # Their backbone runs, but its maps are replaced by ours, so it can be tiny.
    backbone = RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    # Eager, as their float32 mask gives wrong results in torch's fused float64 attention.
    config = RTDetrConfig(
        backbone_config=backbone,
        num_labels=5,
        decoder_layers=3,
        tie_word_embeddings=False,
        attn_implementation="eager",
    )
    theirs = RTDetrForObjectDetection(config)
    assert by_our_names(theirs).keys() == ours.state_dict().keys()
    for name, tensor in by_our_names(theirs).items():
        tensor.data.copy_(ours.state_dict()[name])
    # 56 columns put the outermost anchors inside the masked border.
    maps = [torch.randn(3, 256, 8 // step, 56 // step) for step in (1, 2, 4)]
    return model.config, ours.double(), theirs.double(), [level.double() for level in maps]


def run_theirs(theirs, maps, labels=None):
    pixels = torch.zeros(3, 3, 64, 64, dtype=torch.float64)
    return theirs(pixels, encoder_outputs=BaseModelOutput(last_hidden_state=maps), labels=labels)


def test_every_layer_predicts_the_same(pair):
    _, ours, theirs, maps = pair
    with torch.no_grad():
        found, expected = ours.eval()(maps), run_theirs(theirs.eval(), maps)
    torch.testing.assert_close(
        found.proposals.logits,
        expected.enc_outputs_class.gather(
            1, expected.enc_outputs_class.amax(-1).topk(300).indices[..., None].expand(-1, -1, 5)
        ),
    )
    torch.testing.assert_close(found.heads.logits.transpose(0, 1), expected.intermediate_logits)
    torch.testing.assert_close(
        found.heads.boxes.transpose(0, 1), expected.intermediate_reference_points
    )


def test_losses_and_gradients_are_the_same(pair):
    """The same seed also gives the same denoising queries, so their making is compared too."""
    config, ours, theirs, maps = pair
    targets = [
        Target(torch.randint(5, (n,)), 0.05 + torch.rand(n, 4) * torch.tensor([0.9, 0.9, 0.2, 0.2]))
        for n in (7, 0, 3)
    ]
    torch.manual_seed(1)
    denoising = make_denoising(join_targets(targets), config)
    noisy = denoising.queries
    targets = [Target(labels, boxes.double()) for labels, boxes in targets]
    output = ours.train()(maps, noisy._replace(boxes=noisy.boxes.double()), True)
    losses = detection_losses(output, denoising, join_targets(targets), torch.ones(2), config)

    torch.manual_seed(1)
    expected = run_theirs(
        theirs.train(), maps, [{"class_labels": t.labels, "boxes": t.boxes} for t in targets]
    )
    for name, prefix in {"class": "loss_vfl", "l1": "loss_bbox", "overlap": "loss_giou"}.items():
        terms = [loss for key, loss in expected.loss_dict.items() if key.startswith(prefix)]
        assert len(terms) == 7  # The proposals, three layers and their three denoising twins.
        torch.testing.assert_close(losses[name], sum(terms), rtol=1e-5, atol=0)

    sum(losses.values()).backward()
    expected.loss.backward()
    their_tensors = by_our_names(theirs)
    for name, parameter in ours.named_parameters():
        wanted = their_tensors[name].grad
        assert (parameter.grad - wanted).norm() <= 1e-3 * wanted.norm() + 1e-9, name
