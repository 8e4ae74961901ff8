"""D-FINE and RT-DETR checkpoints as transformers saves them. Only JSON and safetensors are read."""

import warnings
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError

from uavkernels.data.dataset import Category
from uavkernels.data.formats.text import read_json
from uavkernels.errors import DataWarning, InputError
from uavkernels.models.catalog import Preset, preset
from uavkernels.models.networks.config import AutoUAVFormerConfig, ModelConfig
from uavkernels.models.training.finetuning import transformers_names as names
from uavkernels.models.training.finetuning.initial_weights import InitialWeights
from uavkernels.models.weights import check_finite

CONFIG_FILE, TENSORS_FILE = "config.json", "model.safetensors"
# Our decoders compute with these values, and have no option for others.
_FIXED = {
    "feat_strides": [8, 16, 32],
    "num_feature_levels": 3,
    "decoder_activation_function": "relu",
    "decoder_method": "default",
    "decoder_offset_scale": 0.5,
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": 1e-5,
    "learn_initial_query": False,
    "with_box_refine": True,
    "eval_idx": -1,
    "layer_scale": 1,
    "max_num_bins": 32,
    "reg_scale": 4,
    "up": 0.5,
    "top_prob_values": 4,
    "lqe_hidden_dim": 64,
    "lqe_layers": 2,
}
# Each HGNetv2 of timm's, by its stages' input widths.
_HGNETS: dict[tuple[int, ...], str] = {
    (16, 64, 256, 512): "hgnetv2_b0",
    (32, 64, 256, 512): "hgnetv2_b1",
    (32, 96, 384, 768): "hgnetv2_b2",
    (32, 128, 512, 1024): "hgnetv2_b3",
    (48, 128, 512, 1024): "hgnetv2_b4",
    (64, 128, 512, 1024): "hgnetv2_b5",
    (96, 192, 512, 1024): "hgnetv2_b6",
}


class _Backbone(BaseModel, protected_namespaces=()):
    model_type: str = ""
    hidden_act: str = "relu"
    stage_in_channels: tuple[int, ...] = (48, 128, 512, 1024)
    depths: tuple[int, ...] = ()
    hidden_sizes: tuple[int, ...] = ()
    layer_type: str = ""
    use_learnable_affine_block: bool = False


class _Config(BaseModel, extra="allow", protected_namespaces=()):
    model_type: Literal["d_fine", "rt_detr", "rt_detr_v2"]
    backbone_config: _Backbone | None = None
    id2label: dict[int, str] = {0: "LABEL_0", 1: "LABEL_1"}
    d_model: int = 256
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 1024
    decoder_layers: int = 6
    decoder_n_points: int | tuple[int, ...] = 4


def from_hub(name: str, model: str | None) -> InitialWeights:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=[CONFIG_FILE, TENSORS_FILE])
    except Exception as error:  # The hub's client raises many kinds.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{name} is no folder, and the hub did not give it: {reason}") from error
    return from_folder(Path(folder), model, name)


def from_folder(folder: Path, model: str | None, source: str | None = None) -> InitialWeights:
    source = source or str(folder)
    for file in (CONFIG_FILE, TENSORS_FILE):
        if not (folder / file).is_file():
            raise InputError(f"{source} holds neither our weights nor transformers' {file}")
    theirs = read_json(folder / CONFIG_FILE, TypeAdapter(_Config), "a D-FINE's or an RT-DETR's")
    is_dfine = theirs.model_type == "d_fine"
    usual = "autouavformer" if is_dfine else "rt-detr-r18"
    config, recipe, _ = preset(model := model or usual)
    if isinstance(config, AutoUAVFormerConfig) != is_dfine:
        raise InputError(f"{source} is a {theirs.model_type}, which suits {usual}, not {model}")

    backbone, for_backbone = _backbone(theirs.backbone_config or _Backbone(), config)
    decoder = names.DFINE_DECODER if is_dfine else names.RTDETR_DECODER
    saved = _read_tensors(folder / TENSORS_FILE)
    # D-FINE computes with these two tensors, whatever its config says.
    scales = {key: saved.get(f"model.decoder.{key}") for key in ("reg_scale", "up")}
    stated = (theirs.model_extra or {}) | {
        k: t.sum().item() for k, t in scales.items() if t is not None
    }
    unlike = [
        f"{key} is {stated[key]}" for key, ours in _FIXED.items() if stated.get(key, ours) != ours
    ]
    problems = [] if backbone else [f"its backbone is not one of {model}'s"]
    problems += [f"its decoder is not ours, as {', '.join(unlike)}"] if unlike else []
    if len(problems) == 2:
        raise InputError(f"nothing of {source} can be loaded: {', and '.join(problems)}")
    for problem in problems:
        warnings.warn(f"{source}: {problem}, so that is left out", DataWarning, stacklevel=4)
    try:
        config = config.replace(**for_backbone | ({} if unlike else _decoder(theirs)))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    tensors = names.convert(saved, backbone, None if unlike else decoder)
    check_finite(folder / TENSORS_FILE, tensors)
    if backbone is names.HGNET:  # It has learned on unscaled inputs.
        tensors |= {"backbone.mean": torch.zeros(3), "backbone.std": torch.ones(3)}
    if getattr(config, "pacst", False):  # It halves the width of the last map.
        tensors = {n: t for n, t in tensors.items() if not n.startswith("decoder.projections.2.")}
    if not config.denoising_queries:
        tensors.pop("decoder.label_embedding.weight", None)
    classes = tuple(Category(*pair) for pair in sorted(theirs.id2label.items()))
    return InitialWeights(source, model, Preset(config, recipe), tensors, classes, is_foreign=True)


def _read_tensors(file: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except SafetensorError as error:
        raise InputError(f"{file} is cut off, or is not a safetensors file ({error})") from None


def _backbone(theirs: _Backbone, ours: ModelConfig) -> tuple[names.Rules | None, dict[str, Any]]:
    """The rules for its names if the model can take it, and the options that it needs."""
    if theirs.hidden_act != "relu":
        return None, {}
    if isinstance(ours, AutoUAVFormerConfig):
        name = theirs.model_type == "hgnet_v2" and _HGNETS.get(theirs.stage_in_channels)
        # From B4 on, timm's have no affine blocks.
        if not name or (theirs.use_learnable_affine_block and name >= "hgnetv2_b4"):
            return None, {}
        return names.HGNET, {"backbone": name, "zero_pad_stem": True}
    outline = theirs.model_type, theirs.layer_type, theirs.depths, theirs.hidden_sizes
    is_r18 = outline == ("rt_detr_resnet", "basic", (2, 2, 2, 2), (64, 128, 256, 512))
    if not is_r18 or ours.hpfnet or ours.backbone is not None:
        return None, {}
    return names.RESNET, {"norm_eps": 1e-5, "resnet_widths": theirs.hidden_sizes}


def _decoder(theirs: _Config) -> dict[str, Any]:
    points = theirs.decoder_n_points
    return {
        "width": theirs.d_model,
        "heads": theirs.decoder_attention_heads,
        "feedforward_width": theirs.decoder_ffn_dim,
        "decoder_layers": theirs.decoder_layers,
        "points": (points,) * 3 if isinstance(points, int) else points,
        "mask_border_anchors": True,
        "local": False,
        "norm_eps": 1e-5,
    }
