"""What AutoUAVFormer is built from."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from uavkernels.models.networks.architecture import Architecture, ArchitectureText
from uavkernels.models.networks.config.shared import (
    BoxLoss,
    Count,
    DetectorConfig,
    Width,
    shared_description,
)
from uavkernels.settings import OneOrMore


class AutoUAVFormerConfig(DetectorConfig):
    """Holds the settings that AutoUAVFormer is built from.

    Each field is a keyword argument, here and in `create_model`, and carries its own description.
    The defaults give the paper's architecture for DUT Anti-UAV, with D-FINE-M's decoder.
    """

    family: Literal["autouavformer"] = Field(
        default="autouavformer",
        description="The kind of detector, by which a weights file is recognised. It is fixed.",
    )
    architecture: ArchitectureText = Field(
        default=Architecture((5, 4, 4, 3, 5), (8, 8, 8, 4, 4), 256, 1),
        description="The part that a search chooses, written as `{encoder depth; MLP ratios; "
        "heads; encoder width; neck stages}`.",
    )
    # A plain name: timm would fetch or read the model that a name with a prefix points to.
    backbone: str = Field(
        default="hgnetv2_b2",
        pattern=r"^[\w.]+$",
        description="The name of [a timm model](models.md#backbones), or one of our "
        "small ones: `plain_nano`, of dense 3x3 convolutions, and `hgnetv2_nano`.",
    )
    zero_pad_stem: bool = Field(
        default=False,
        description="Whether HGNetv2's pooled stem is padded with zeros, as D-FINE's weights "
        "expect. Otherwise it is padded with minus infinity, as in timm.",
    )
    position_grid: Count = Field(
        default=20,
        description="The side of the learned position table, which is resized to the map.",
    )
    mkcd: bool = Field(
        default=True,
        description="Whether the neck is MKCD-FPN. Otherwise it is RT-DETR's, and the "
        "architecture's number of stages is unused.",
    )
    gelan: bool = Field(
        default=False,
        description="Whether a model without `mkcd` has D-FINE's neck, of GELAN blocks, in place "
        "of RT-DETR's.",
    )
    mkcd_kernels: Annotated[tuple[Count, ...], OneOrMore] = Field(
        default=(3, 5, 7),
        min_length=1,
        max_length=16,
        description="The odd sides of the neck's parallel depthwise kernels.",
    )
    mkcd_centre: int = Field(
        default=4,
        ge=3,
        le=5,
        description="The pyramid level, from 3 to 5, at which each neck stage gathers its maps.",
    )
    neck_depth: Count = Field(
        default=2, description="The number of blocks in each of the neck's C2f or RepC3 modules."
    )
    sr_weight: float = Field(
        default=1.0,
        ge=0,
        description="The weight of the super-resolution loss. 0 leaves that branch out. The "
        "paper's loss ratio r is a weight of 7.5 / r.",
    )
    sr_width: Width = Field(
        default=64, description="The number of channels in the super-resolution branch."
    )
    sr_blocks: Count = Field(
        default=8, description="The number of residual blocks in the super-resolution branch."
    )

    decoder_layers: Count = Field(default=4, description=shared_description("decoder_layers"))
    points: tuple[Count, Count, Count] = Field(
        default=(3, 6, 3), description=shared_description("points")
    )
    box_loss: BoxLoss = Field(default="giou", description=shared_description("box_loss"))
    norm_eps: float = Field(default=1e-5, gt=0, description=shared_description("norm_eps"))
    norm_momentum: float = Field(
        default=0.1, gt=0, le=1, description=shared_description("norm_momentum")
    )

    @field_validator("mkcd_kernels")
    @classmethod
    def _check_kernels(cls, kernels: tuple[int, ...]) -> tuple[int, ...]:
        if any(kernel % 2 == 0 for kernel in kernels):
            raise ValueError("kernel sizes must be odd")
        return kernels
