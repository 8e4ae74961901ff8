"""Rewrites the tensor names of transformers' D-FINE and RT-DETR into ours."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor

Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

HGNET: Rules = [
    (r"^backbone\.model\.embedder", "backbone.network.stem"),
    (r"^backbone\.model\.encoder\.stages\.", "backbone.network.stages_"),
    (r"convolution", "conv"),
    (r"normalization", "bn"),
]
RESNET: Rules = [
    (r"^backbone\.model\.embedder\.embedder", "backbone.stem"),
    (r"^backbone\.model\.encoder\.stages\.(\d)\.layers", r"backbone.stages.\1"),
    (r"\.layer\.", ".main."),
    (r"shortcut\.(?!\d)", "shortcut.0."),
    (r"convolution", "conv"),
    (r"normalization", "norm"),
]
_ATTENTION = {"q": "query", "k": "key", "v": "value", "o": "output", "out": "output"}
_DECODER: Rules = [
    (r"^decoder\.", ""),
    (r"^decoder_input_proj\.(\d)\.0", r"projections.\1.conv"),
    (r"^decoder_input_proj\.(\d)\.1", r"projections.\1.norm"),
    (r"\.layers\.(\d)\.(?=weight|bias)", lambda match: f".{2 * int(match[1])}."),
    (r"(mlp\.)?fc([12])", lambda match: f"mlp.{2 * int(match[2]) - 2}"),
    (r"\.mlp\.", ".feedforward."),
    (r"^enc_output", "selection.embed"),
    (r"^enc_score_head", "selection.class_head"),
    (r"^enc_bbox_head", "selection.box_head"),
    (r"^query_pos_head", "position"),
    (r"^denoising_class_embed", "label_embedding"),
    (r"^class_embed", "class_heads"),
    (r"self_attn\.(q|k|v|o|out)_proj", lambda match: f"self_attention.{_ATTENTION[match[1]]}"),
    (r"self_attn_layer_norm", "self_attention_norm"),
    (r"encoder_attn_layer_norm|gateway\.norm", "cross_attention_norm"),
    (r"encoder_attn", "cross_attention"),
    (r"final_layer_norm", "feedforward_norm"),
    (r"^", "decoder."),
]
RTDETR_DECODER: Rules = [*_DECODER, (r"bbox_embed", "box_heads")]
DFINE_DECODER: Rules = [
    *_DECODER,
    (r"bbox_embed", "edge_heads"),
    (r"pre_bbox_head", "plain_box_head"),
    (r"lqe_layers\.(\d+)\.reg_conf", r"quality_heads.\1.mlp"),
    (r"gateway\.gate", "gate.0"),
]
# Their neck, which ours does not resemble, and their constants.
_NOT_OURS = re.compile(r"^encoder|points_scale$|^decoder\.(reg_scale|up)$")


def renamed(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def convert(
    tensors: Mapping[str, Tensor], backbone: Rules | None, decoder: Rules | None
) -> dict[str, Tensor]:
    """A part with no rules is left out."""
    converted = {}
    for saved, tensor in tensors.items():
        name = saved.removeprefix("model.")
        rules = backbone if name.startswith("backbone") else decoder
        if rules is not None and not _NOT_OURS.search(name):
            converted[renamed(name, rules)] = tensor
    return converted
