"""What a model is built from. The config travels in its weights file."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from uavkernels.models.networks.architecture import Architecture, ArchitectureText
from uavkernels.settings import OneOrMore, Settings

# The upper limits keep a damaged weights file from asking for a model that never finishes building.
Count = Annotated[int, Field(ge=1, le=64)]
Width = Annotated[int, Field(ge=8, le=8192, multiple_of=8)]

WINDOW = 192  # In pixels: the side of the squares within which a local network attends and pools.


class DetectorConfig(Settings):
    """Holds the settings of the decoder and the loss, which both detectors share."""

    num_classes: int = Field(
        default=80,
        ge=1,
        le=100_000,
        description="The number of classes. Training takes it from the data.",
    )
    width: Width = Field(
        default=256, description="The number of channels in the neck and the decoder."
    )
    heads: Count = Field(
        default=8, description="The number of attention heads. It must divide `width`."
    )
    feedforward_width: Width = Field(
        default=1024, description="The hidden width of each transformer layer's feed-forward block."
    )
    decoder_layers: Count = Field(
        default=3, description="The number of decoder layers, each of which refines the boxes."
    )
    points: tuple[Count, Count, Count] = Field(
        default=(4, 4, 4),
        description="How many places each attention head samples on the maps at strides 8, 16 and "
        "32.",
    )
    num_queries: int = Field(
        default=300,
        ge=1,
        le=100_000,
        description="The most objects that the model can find in one look at an input or tile. "
        "A `local` model has that many on 192x192 pixels, and more on a larger tile.",
    )
    local: bool = Field(
        default=False,
        description="Whether the network works alike on inputs of any size. Anchors and box codes "
        "are then in pixels, attention and pooling stay within windows of 192 pixels, and "
        "queries do not attend to each other.",
    )
    mask_border_anchors: bool = Field(
        default=False,
        description="Whether to mask anchors outside (0.01, 0.99) of the input, as transformers "
        "does. Small objects lie at the border too, so it is off by default.",
    )
    norm_eps: float = Field(
        default=1e-3, gt=0, description="The epsilon of BatchNorm. A timm backbone keeps its own."
    )
    norm_momentum: float = Field(
        default=0.03,
        gt=0,
        le=1,
        description="The momentum of BatchNorm. A timm backbone keeps its own.",
    )

    box_loss: Literal["giou", "mpdiou", "adaptdist"] = Field(
        default="adaptdist",
        description="The loss on box overlap: `giou`, `mpdiou`, or HSF-DETR's `adaptdist`.",
    )
    adhw: float = Field(
        default=2.5,
        gt=0,
        description="The number that divides the corner distances in the `adaptdist` loss.",
    )
    class_loss: Literal["vfl", "mal"] = Field(
        default="vfl",
        description="The classification loss: `vfl` is the varifocal loss, and `mal` is DEIM's "
        "matchability-aware loss.",
    )
    matches_per_object: Count = Field(
        default=1,
        description="How many queries learn each object. More than one speeds up short runs, and "
        "prediction then suppresses duplicates.",
    )
    dense_matches: int = Field(
        default=0,
        ge=0,
        le=27,
        description="If it is not 0, query selection is trained on all tokens, and this many of "
        "them are matched to each object.",
    )
    denoising_queries: int = Field(
        default=100,
        ge=0,
        le=100_000,
        description="About how many noisy copies of true boxes join the queries in training, each "
        "with a negative twin. 0 turns denoising off.",
    )

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


def _shared_description(name: str) -> str | None:
    return DetectorConfig.model_fields[name].description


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
        description="The name of a timm model with maps at strides 8, 16 and 32, or one of our "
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

    decoder_layers: Count = Field(default=4, description=_shared_description("decoder_layers"))
    points: tuple[Count, Count, Count] = Field(
        default=(3, 6, 3), description=_shared_description("points")
    )
    box_loss: Literal["giou", "mpdiou", "adaptdist"] = Field(
        default="giou", description=_shared_description("box_loss")
    )
    norm_eps: float = Field(default=1e-5, gt=0, description=_shared_description("norm_eps"))
    norm_momentum: float = Field(
        default=0.1, gt=0, le=1, description=_shared_description("norm_momentum")
    )

    @field_validator("mkcd_kernels")
    @classmethod
    def _check_kernels(cls, kernels: tuple[int, ...]) -> tuple[int, ...]:
        if any(kernel % 2 == 0 for kernel in kernels):
            raise ValueError("kernel sizes must be odd")
        return kernels


ModelConfig = HSFDETRConfig | AutoUAVFormerConfig
