"""How a model is trained."""

from typing import Literal

from pydantic import Field

from uavkernels.models.deploy.devices import Precision
from uavkernels.models.training.augmentation import Augmentation


class Recipe(Augmentation):
    """The defaults are the recipe of HSF-DETR's paper."""

    epochs: int = Field(default=350, ge=1)
    batch_size: int = Field(default=4, ge=1)
    accumulate: int = Field(default=1, ge=1)  # Batches in each step, on each rank.
    optimizer: Literal["adamw", "muon"] = "adamw"
    precision: Precision = "float32"
    learning_rate: float = Field(default=1e-4, gt=0)
    weight_decay: float = Field(default=1e-4, ge=0)
    warmup_steps: int = Field(default=2000, ge=0)
    decay_share: float = Field(default=0.0, ge=0, le=1)
    plain_share: float = Field(default=0.0, ge=0, le=1)
    max_gradient_norm: float = Field(default=0.1, gt=0)
    ema_decay: float = Field(default=0.9999, ge=0, lt=1)
    ema_ramp_steps: int = Field(default=2000, ge=1)
    validations: int = Field(default=350, ge=1)
