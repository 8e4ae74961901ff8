"""What HSF-DETR is built from."""

from typing import Literal, Self

from pydantic import Field, model_validator

from uavkernels.models.networks.config.shared import Count, DetectorConfig, Width


class HSFDETRConfig(DetectorConfig):
    """Holds the settings that HSF-DETR is built from. The defaults give the paper's model.

    Each field is a keyword argument, here and in `create_model`, and carries its own description.
    With `box_loss`, the switches `hpfnet`, `multiscalenet` and `pacst` are the columns of the
    paper's Table 1.
    """

    family: Literal["hsf-detr"] = Field(
        default="hsf-detr",
        description="The kind of detector, by which a weights file is recognised. It is fixed.",
    )
    hpfnet: bool = Field(
        default=True,
        description="Whether the backbone is HPFNet. Otherwise it is the baseline's ResNet-18-vd.",
    )
    # A plain name: timm would fetch or read the model that a name with a prefix points to.
    backbone: str | None = Field(
        default=None,
        pattern=r"^[\w.]+$",
        description="The name of [a backbone](models.md#backbones): a model of timm's, or one of "
        "ours. In HSF-DETR it takes the place of the one that `hpfnet` chooses.",
    )
    multiscalenet: bool = Field(
        default=True,
        description="Whether MultiScaleNet brings the detail of the stride-4 map into the neck.",
    )
    pacst: bool = Field(
        default=True,
        description="Whether PACST aligns and mixes the neck's maps before the decoder.",
    )
    mpc_steps: int = Field(
        default=3,
        ge=2,
        le=5,
        description="The number of steps, from 2 to 5, in each of HPFNet's convolution cascades.",
    )
    attention_step: int = Field(
        default=1,
        ge=0,
        description="The step of the cascade before which HPFNet's deep stages attend. Steps 1, 2 "
        "and 3 are the 3x3, 5x5 and 7x7 convolutions. With 0, no stage attends.",
    )
    stem_width: Width = Field(default=64, description="The number of channels in HPFNet's stem.")
    stage_widths: tuple[Width, Width, Width, Width] = Field(
        default=(128, 256, 384, 384),
        description="The number of channels in each of HPFNet's four stages.",
    )
    stage_depths: tuple[Count, Count, Count, Count] = Field(
        default=(1, 1, 1, 3), description="The number of blocks in each of HPFNet's four stages."
    )
    resnet_widths: tuple[Width, Width, Width, Width] = Field(
        default=(64, 128, 256, 512),
        description="The number of channels in each of the ResNet's four stages.",
    )
    neck_depth: Count = Field(
        default=3, description="The number of blocks in each of the neck's RepC3 modules."
    )

    @model_validator(mode="after")
    def _check_attention_step(self) -> Self:
        if self.attention_step > self.mpc_steps:
            raise ValueError(
                f"attention_step ({self.attention_step}) must be at most mpc_steps "
                f"({self.mpc_steps})"
            )
        return self
