"""The named models, each with its training recipe."""

from typing import Any, NamedTuple

from uavkernels.errors import InputError
from uavkernels.models.config import HSFDETRConfig
from uavkernels.models.hsf_detr import HSFDETR
from uavkernels.models.training.recipe import Recipe


class Preset(NamedTuple):
    config: HSFDETRConfig
    recipe: Recipe


PRESETS = {
    "hsf-detr": Preset(HSFDETRConfig(), Recipe()),
    "rt-detr-r18": Preset(
        HSFDETRConfig(hpfnet=False, multiscalenet=False, pacst=False, box_loss="giou"), Recipe()
    ),
    "hsf-detr-nano": Preset(
        HSFDETRConfig(
            stem_width=16,
            stage_widths=(32, 64, 96, 96),
            stage_depths=(1, 1, 1, 1),
            neck_depth=1,
            width=64,
            heads=4,
            feedforward_width=128,
            decoder_layers=2,
            num_queries=60,
            class_loss="mal",
            matches_per_object=3,
            dense_matches=4,
            denoising_queries=0,
        ),
        Recipe(
            size=(192, 192),
            tiled=True,
            epochs=30,
            batch_size=8,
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
        ),
    ),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no model {name!r}; the models are {', '.join(PRESETS)}")
    return PRESETS[name]


def create_model(name: str, **options: Any) -> HSFDETR:
    """A model with random weights. `options` change fields of its config, such as num_classes."""
    return HSFDETR(preset(name).config.replace(**options))
