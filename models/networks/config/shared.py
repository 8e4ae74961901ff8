"""The settings that both detectors have."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from uavkernels.settings import Settings

# The upper limits keep a damaged weights file from asking for a model that never finishes building.
Count = Annotated[int, Field(ge=1, le=64)]
Width = Annotated[int, Field(ge=8, le=8192, multiple_of=8)]

BoxLoss = Literal[
    "giou", "mpdiou", "adaptdist", "focaler-giou", "wise-giou", "wise-mpdiou", "focaler-wise-giou"
]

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

    box_loss: BoxLoss = Field(
        default="adaptdist",
        description="The [loss on box overlap](hsf-detr.md#box-losses): `giou`, `mpdiou`, "
        "HSF-DETR's `adaptdist`, `focaler-giou`, `wise-giou`, `wise-mpdiou` or "
        "`focaler-wise-giou`.",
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


def shared_description(name: str) -> str | None:
    """Return the description of a shared field, for a config that gives it another default."""
    return DetectorConfig.model_fields[name].description
