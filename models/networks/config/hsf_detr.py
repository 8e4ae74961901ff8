"""What HSF-DETR is built from."""

from typing import Literal

from pydantic import Field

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
        description="Whether the backbone is HPFNet. Otherwise it is ResNet-18-vd, whose sizes "
        "are fixed.",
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
    stem_width: Width = Field(default=64, description="The number of channels in HPFNet's stem.")
    stage_widths: tuple[Width, Width, Width, Width] = Field(
        default=(128, 256, 384, 384),
        description="The number of channels in each of HPFNet's four stages.",
    )
    stage_depths: tuple[Count, Count, Count, Count] = Field(
        default=(1, 1, 1, 3), description="The number of blocks in each of HPFNet's four stages."
    )
    neck_depth: Count = Field(
        default=3, description="The number of blocks in each of the neck's RepC3 modules."
    )
