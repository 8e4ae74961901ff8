"""The arguments of a run, and the checks of them that training and search share."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uavkernels.errors import InputError
from uavkernels.models.catalog import Preset
from uavkernels.settings import Settings, apply_options


@dataclass(frozen=True, kw_only=True)
class Request:
    """Those of `train`'s arguments that decide the weights. None or empty means not stated."""

    data: list[Path]
    format: str | None
    class_map: Mapping[str, str] | None
    loose: list[Path]
    backgrounds: list[Path]
    weights: str | os.PathLike[str] | None
    pretrained: bool
    model: str | None
    minutes: float | None
    seed: int | None
    compile: bool | None
    options: Mapping[str, Any]  # With `epochs`.


def check_length(epochs: int | None, minutes: float | None) -> None:
    if epochs is not None and minutes is not None:
        raise InputError("give epochs or minutes, not both")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be above 0, not {minutes}")


def as_saved(base: Preset, saved: Mapping[str, Any] | None) -> Preset:
    """Return a preset with the options of a stopped run, which may predate today's defaults."""
    if saved is None or saved.get("family") != base.config.family:
        return base
    names = {*type(base.config).model_fields, *type(base.recipe).model_fields}
    options = {name: saved[name] for name in names & saved.keys()}
    config, recipe = apply_options(options, base.config, base.recipe)
    return base._replace(config=config, recipe=recipe)


def configure(base: Preset, options: dict[str, Any], *more: Settings) -> list[Any]:
    """A config and recipe, and any more settings, changed by a user's options."""
    if "num_classes" in options:
        raise InputError("num_classes comes from the data set, and cannot be set for training")
    return apply_options(options, base.config, base.recipe, *more)
