"""What a model is built from. The config travels in its weights file."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from uavkernels.models.networks.architecture import Architecture, ArchitectureText
from uavkernels.settings import OneOrMore, Settings

# The upper limits keep a damaged weights file from asking for a model that never finishes building.
Count = Annotated[int, Field(ge=1, le=64)]
Width = Annotated[int, Field(ge=8, le=8192, multiple_of=8)]


class DetectorConfig(Settings):
    """The decoder and the loss."""

    num_classes: int = Field(default=80, ge=1, le=100_000)
    width: Width = 256
    heads: Count = 8
    feedforward_width: Width = 1024
    decoder_layers: Count = 3
    points: tuple[Count, Count, Count] = (4, 4, 4)
    num_queries: int = Field(default=300, ge=1, le=100_000)
    mask_border_anchors: bool = False
    norm_eps: float = Field(default=1e-3, gt=0)
    norm_momentum: float = Field(default=0.03, gt=0, le=1)

    box_loss: Literal["giou", "mpdiou", "adaptdist"] = "adaptdist"
    adhw: float = Field(default=2.5, gt=0)
    class_loss: Literal["vfl", "mal"] = "vfl"
    matches_per_object: Count = 1
    dense_matches: int = Field(default=0, ge=0, le=27)
    denoising_queries: int = Field(default=100, ge=0, le=100_000)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        return self


class HSFDETRConfig(DetectorConfig):
    """With `box_loss`, the three switches are the columns of the paper's Table 1."""

    family: Literal["hsf-detr"] = "hsf-detr"
    hpfnet: bool = True
    multiscalenet: bool = True
    pacst: bool = True
    mpc_steps: int = Field(default=3, ge=2, le=5)
    stem_width: Width = 64
    stage_widths: tuple[Width, Width, Width, Width] = (128, 256, 384, 384)
    stage_depths: tuple[Count, Count, Count, Count] = (1, 1, 1, 3)
    neck_depth: Count = 3


class AutoUAVFormerConfig(DetectorConfig):
    """The defaults are the paper's architecture for DUT Anti-UAV, on D-FINE-M's decoder."""

    family: Literal["autouavformer"] = "autouavformer"
    architecture: ArchitectureText = Architecture((5, 4, 4, 3, 5), (8, 8, 8, 4, 4), 256, 1)
    # A plain name: timm would fetch or read the model that a name with a prefix points to.
    backbone: str = Field(default="hgnetv2_b2", pattern=r"^[\w.]+$")
    zero_pad_stem: bool = False
    position_grid: Count = 20
    mkcd: bool = True
    mkcd_kernels: Annotated[tuple[Count, ...], OneOrMore] = Field(
        default=(3, 5, 7), min_length=1, max_length=16
    )
    mkcd_centre: int = Field(default=4, ge=3, le=5)
    neck_depth: Count = 2
    sr_weight: float = Field(default=1.0, ge=0)
    sr_width: Width = 64
    sr_blocks: Count = 8

    decoder_layers: Count = 4
    points: tuple[Count, Count, Count] = (3, 6, 3)
    box_loss: Literal["giou", "mpdiou", "adaptdist"] = "giou"
    norm_eps: float = Field(default=1e-5, gt=0)
    norm_momentum: float = Field(default=0.1, gt=0, le=1)

    @field_validator("mkcd_kernels")
    @classmethod
    def _check_kernels(cls, kernels: tuple[int, ...]) -> tuple[int, ...]:
        if any(kernel % 2 == 0 for kernel in kernels):
            raise ValueError("kernel sizes must be odd")
        return kernels


ModelConfig = HSFDETRConfig | AutoUAVFormerConfig
