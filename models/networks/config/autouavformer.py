"""What AutoUAVFormer is built from."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from uavkernels.models.networks.architecture import Architecture, ArchitectureText
from uavkernels.models.networks.config.shared import (
    BoxLoss,
    Count,
    DetectorConfig,
    Width,
    shared_description,
)
from uavkernels.settings import OneOrMore

Depth = Annotated[int, Field(ge=0, le=64)]
InputScale = Annotated[float, Field(ge=0.1, le=4)]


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
        "heads; encoder width; neck stages}`. Further groups, such as `neck_width=32`, set the "
        "[other sizes](search.md#the-space) that a search varies, and win over those options.",
    )
    input_scale: InputScale = Field(
        default=1.0,
        description="A further factor by which pictures are scaled for a `tiled` model, in "
        "training and in prediction. Below 1 it is faster, and above 1 it sees smaller objects.",
    )
    # A plain name: timm would fetch or read the model that a name with a prefix points to.
    backbone: str = Field(
        default="hgnetv2_b2",
        pattern=r"^[\w.]+$",
        description="The name of [a timm model](models.md#backbones), or one of our "
        "small ones: `plain_nano`, of dense 3x3 convolutions, and `hgnetv2_nano`.",
    )
    backbone_widths: tuple[Width, Width, Width, Width] | None = Field(
        default=None,
        description="The channels of `plain_nano` at strides 4, 8, 16 and 32. By default they are "
        "32, 48, 64 and 96.",
    )
    backbone_depths: tuple[Depth, Depth, Depth] | None = Field(
        default=None,
        description="The residual layers of `plain_nano` at strides 8, 16 and 32. By default they "
        "are 1, 2 and 1.",
    )
    fine_maps: bool = Field(
        default=False,
        description="Whether a timm backbone gives its maps at strides 4, 8 and 16, in place of "
        "8, 16 and 32. DLA and TResNet weights from release 0.1.0 have it.",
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
    neck_width: Width | None = Field(
        default=None,
        description="The number of channels inside MKCD-FPN. By default it is `width`, which the "
        "decoder keeps.",
    )
    neck_depth: Depth = Field(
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

    @model_validator(mode="before")
    @classmethod
    def _spell_out_sizes(cls, fields: Any) -> Any:
        # The field's own check reports an architecture that cannot be read.
        with suppress(KeyError, TypeError, ValueError):
            return fields | Architecture.parse(fields["architecture"]).as_options()
        return fields

    @model_validator(mode="after")
    def _check_neck_width(self) -> Self:
        if self.neck_width is not None and not self.mkcd:
            raise ValueError("neck_width is for MKCD-FPN, so it needs mkcd=true")
        return self

    @field_validator("mkcd_kernels")
    @classmethod
    def _check_kernels(cls, kernels: tuple[int, ...]) -> tuple[int, ...]:
        if any(kernel % 2 == 0 for kernel in kernels):
            raise ValueError("kernel sizes must be odd")
        return kernels
