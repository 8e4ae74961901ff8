"""How a model is trained."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from uavkernels.data.bands import checked_bands
from uavkernels.models.deploy.devices import Precision
from uavkernels.models.training.augmentation import Augmentation
from uavkernels.settings import OneOrMore


class Recipe(Augmentation):
    """Holds the settings of a training run. The defaults are the recipe of HSF-DETR's paper.

    Each field is a keyword argument, here and in `train`, and carries its own description.
    """

    epochs: int = Field(
        default=350,
        ge=1,
        description="The length of the run. An epoch is as many inputs as there are training "
        "images or scene tiles.",
    )
    batch_size: int = Field(
        default=4, ge=1, description="The number of inputs in each batch, on each rank."
    )
    accumulate: int = Field(
        default=1,
        ge=1,
        description="The number of batches whose gradients each step adds up, on each rank.",
    )
    stitch: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of the steps in which each four inputs of a batch are stitched into "
        "one of twice the side, so that the model learns places far from any border. It "
        "needs a `local` model, and a `batch_size` that is a multiple of 4.",
    )
    optimizer: Literal["adamw", "muon"] = Field(
        default="adamw",
        description="The optimiser. With `muon`, Muon trains the hidden layers and AdamW the rest.",
    )
    precision: Precision = Field(
        default="float32",
        description="The type to compute in. `bfloat16` and `float16` train under autocast, which "
        "is faster on a GPU.",
    )
    learning_rate: float = Field(
        default=1e-4, gt=0, description="The learning rate after the warm-up and before the decay."
    )
    weight_decay: float = Field(
        default=1e-4, ge=0, description="The weight decay. Biases and norms get none."
    )
    warmup_steps: int = Field(
        default=2000,
        ge=0,
        description="The number of steps over which the learning rate rises linearly. The warm-up "
        "takes at most a fifth of the run.",
    )
    decay_share: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of the run, at its end, over which the learning rate falls "
        "linearly to zero.",
    )
    plain_share: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of the run, at its end, that uses no mosaics and no zoom.",
    )
    max_gradient_norm: float = Field(
        default=0.1, gt=0, description="The norm to which a larger gradient is clipped."
    )
    ema_decay: float = Field(
        default=0.9999,
        ge=0,
        lt=1,
        description="The final decay of the moving average of the weights, which is the model "
        "that is scored and saved.",
    )
    ema_ramp_steps: int = Field(
        default=2000,
        ge=1,
        description="How slowly the average reaches its final decay. At each step the decay is "
        "`ema_decay * (1 - exp(-step / ema_ramp_steps))`.",
    )
    mining_rounds: int = Field(
        default=0,
        ge=0,
        le=1000,
        description="How many times the run looks for false alarms in all its training images. "
        "Later `tiled` crops are then often placed on them.",
    )
    threshold: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The threshold that is saved with the weights. By default it is the one with "
        "the best F1 on the val split.",
    )
    validations: int = Field(
        default=350,
        ge=1,
        description="The most validations in a run. They are evenly spaced, at most one an epoch, "
        "and take about 5% of a run with `--minutes`.",
    )
    patience: int = Field(
        default=0,
        ge=0,
        description="The run stops early after this many validations in a row without a better "
        "AP. With 0 it never does.",
    )
    freeze: Annotated[tuple[str, ...], OneOrMore] = Field(
        default=(),
        description="The parts that do not learn, such as `backbone`, or the beginnings of their "
        "tensors' names.",
    )
    bands: Annotated[tuple[int, ...], OneOrMore, AfterValidator(checked_bands)] | None = Field(
        default=None,
        description="The band for grey, or the three for red, green and blue, of rasters with "
        "GeoJSON labels. They count from 1, and the weights record them.",
    )

    @field_validator("freeze")
    @classmethod
    def _tidy_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """One choice has one spelling, so that runs can be matched by their options."""
        return tuple(sorted({name.strip() for name in ",".join(names).split(",")} - {""}))
