"""The named models, each with its training recipe."""

from typing import Any, NamedTuple

from uavkernels.errors import InputError
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.building import build_model
from uavkernels.models.networks.config import AutoUAVFormerConfig, HSFDETRConfig, ModelConfig
from uavkernels.models.training.recipe import Recipe


class Preset(NamedTuple):
    config: ModelConfig
    recipe: Recipe
    purpose: str = ""  # One line, which `uavkernels models` shows.


_NANO_DECODER: dict[str, Any] = {
    "width": 64,
    "heads": 4,
    "feedforward_width": 128,
    "decoder_layers": 2,
    "num_queries": 60,
    "class_loss": "mal",
    "matches_per_object": 3,
    "dense_matches": 4,
    "denoising_queries": 0,
    "local": True,
}
_NANO_RECIPE = Recipe(
    size=(192, 192),
    tiled=True,
    epochs=30,
    batch_size=8,
    stitch=0.5,
    optimizer="muon",
    learning_rate=6e-3,
    weight_decay=0.05,
    warmup_steps=60,
    decay_share=0.7,
    max_gradient_norm=1.0,
    ema_decay=0.99,
    ema_ramp_steps=200,
    validations=4,
    zoom=0.25,
    saturation=0.4,
    brightness=0.3,
)
_AUTOUAVFORMER_RECIPE = Recipe(
    epochs=200, batch_size=2, warmup_steps=500, ema_ramp_steps=1000, plain_share=0.09
)

PRESETS = {
    "hsf-detr": Preset(HSFDETRConfig(), Recipe(), "Small objects seen from a drone."),
    "rt-detr-r18": Preset(
        HSFDETRConfig(hpfnet=False, multiscalenet=False, pacst=False, box_loss="giou"),
        Recipe(),
        "The baseline that HSF-DETR is compared with.",
    ),
    "hsf-detr-nano": Preset(
        HSFDETRConfig(
            stem_width=16,
            stage_widths=(32, 64, 96, 96),
            stage_depths=(1, 1, 1, 1),
            resnet_widths=(16, 32, 48, 64),  # As many parameters as this HPFNet.
            neck_depth=1,
            **_NANO_DECODER,
        ),
        _NANO_RECIPE,
        "Small objects seen from a drone. It learns quickly on a CPU.",
    ),
    "autouavformer": Preset(
        AutoUAVFormerConfig(),
        _AUTOUAVFORMER_RECIPE,
        "Drones in sky and clutter, with the architecture for DUT Anti-UAV.",
    ),
    "autouavformer-detfly": Preset(
        AutoUAVFormerConfig().replace(
            architecture="{8; 3,5,3,3,1,1,5,5; 16,4,4,4,4,2,8,4; 320; 1}"
        ),
        _AUTOUAVFORMER_RECIPE,
        "Drones seen from another drone, with the architecture for Det-Fly.",
    ),
    "autouavformer-swarm": Preset(
        AutoUAVFormerConfig().replace(architecture="{6; 2,2,2,1,1,2; 16,4,4,16,2,4; 256; 1}"),
        _AUTOUAVFORMER_RECIPE,
        "Swarms of drones, with the architecture for UAVSwarm.",
    ),
    "d-fine-m": Preset(
        AutoUAVFormerConfig().replace(
            architecture="{1; 4; 8; 256; 1}", mkcd=False, gelan=True, sr_weight=0
        ),
        _AUTOUAVFORMER_RECIPE,
        "The baseline that AutoUAVFormer is compared with.",
    ),
    "autouavformer-nano": Preset(
        AutoUAVFormerConfig().replace(
            architecture="{2; 2,2; 4,4; 64; 1}",
            backbone="plain_nano",
            position_grid=6,
            neck_depth=1,
            sr_width=8,
            sr_blocks=1,
            **_NANO_DECODER | {"num_queries": 40},
        ),
        _NANO_RECIPE,
        "Drones and birds in sky and clutter. It learns quickly on a CPU.",
    ),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no model {name!r}; the models are {', '.join(PRESETS)}")
    return PRESETS[name]


def create_model(name: str, *, pretrained: bool = False, **options: Any) -> DetectionModel:
    """Build a named model with random weights.

    Args:
        name: The model's name, such as "hsf-detr" or "autouavformer-nano".
        pretrained: Whether a backbone of timm's starts from timm's weights.
        **options: Changes to fields of its config, such as `num_classes`.

    Returns:
        A module that takes RGB images (B, 3, H, W) in [0, 1], and gives logits and boxes. Given
        targets too, it gives the losses.
    """
    return build_model(preset(name).config.replace(**options), pretrained)
