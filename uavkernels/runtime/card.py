"""The one description of a trained model, which weights files and ONNX files both hold."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from uavkernels.data.bands import checked_bands
from uavkernels.data.dataset import Category
from uavkernels.errors import InputError
from uavkernels.runtime.header import Header
from uavkernels.settings import InputSize, Settings

MOST_SCALE = 4
LEAST_TILE, LARGEST_TILE = 64, 4096


class InferenceSettings(Settings):
    """Says how a picture becomes the network's inputs, and how its outputs become boxes.

    Attributes:
        size: The height and width of the network's input.
        tiled: Whether a picture is cut into tiles of that size. Otherwise it is stretched to it.
        scale: The factor by which a picture is scaled before it is cut into tiles, in the finest
            pass.
        tile_overlap: The least share of its side that a tile has in common with the next. Fitted
            tiles have `object_side` in common instead.
        pixels: The rule by which a file becomes RGB values.
        duplicate_iou: Of boxes of one class that overlap by more, only the best is kept, and so it
            is of boxes of two classes that nearly coincide. With None, all are kept.
        threshold: The lowest score that is reported by default.
        any_size: Whether the network works alike on inputs of any size. Tiles are then fitted to
            the picture, and `size` is only the size that it was trained on.
        object_side: The long side, in the input's pixels, up to which the network knows objects.
            Larger ones are sought in coarser passes. With None, there is only one pass.
        tile: With `any_size`, the side of the finest pass's square tiles, in place of fitted ones.
            No tile of a coarser pass is larger, unless it has the least size.
        ground_resolution: The metres of a pixel in the rasters that the model was trained on. A
            raster with other pixels is resampled to it, and `scale` applies after that.
        bands: The bands of a TIFF that the model was trained on, counted from 1.
    """

    size: InputSize = (640, 640)
    tiled: bool = False
    scale: float = Field(default=1.0, gt=0, le=MOST_SCALE)
    tile_overlap: float = Field(default=0.25, ge=0, le=0.75)
    pixels: Literal["upright-rgb"] = "upright-rgb"
    duplicate_iou: float | None = Field(default=None, gt=0, le=1)
    threshold: float = Field(default=0.5, ge=0, le=1)
    any_size: bool = False
    object_side: int | None = Field(default=None, ge=16, le=8192)
    tile: int | None = Field(default=None, ge=LEAST_TILE, le=LARGEST_TILE)
    ground_resolution: float | None = Field(default=None, gt=0)
    bands: Annotated[tuple[int, ...], AfterValidator(checked_bands)] | None = None

    @model_serializer(mode="wrap")
    def _without_unset_options(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave fields out of files that do not use them, as earlier releases would refuse them."""
        fields = dump(self)
        for name in ("tile", "ground_resolution", "bands"):
            if getattr(self, name) is None:
                fields.pop(name, None)
        return fields

    def with_scan(self, scale: float | None, tile: int | None) -> Self:
        """Apply a user's choice of the scale and the tiles.

        Args:
            scale: The scale of the finest pass, or None to keep it. It takes the place of any
                resampling to the ground resolution.
            tile: The side of the finest pass's square tiles, or None to keep the model's own.

        Returns:
            The changed settings. With either choice, pictures are tiled and not stretched.
        """
        settings = self
        if scale is not None:
            if not 0 < scale <= MOST_SCALE:
                raise InputError(f"scale must be above 0 and at most {MOST_SCALE}, not {scale}")
            settings = settings.replace(tiled=True, scale=scale, ground_resolution=None)
        if tile is not None:
            if not self.any_size and self.size != (tile, tile):
                height, width = self.size
                raise InputError(
                    f"tile cannot be {tile}: this model only works on inputs of {width}x{height}"
                )
            if not LEAST_TILE <= tile <= LARGEST_TILE:
                raise InputError(f"tile must be from {LEAST_TILE} to {LARGEST_TILE}, not {tile}")
            settings = settings.replace(tiled=True, tile=tile if self.any_size else None)
        return settings


class ModelCard(Header):
    """Describes a trained model: all that prediction needs beside the network itself.

    A later release may add a field here that only describes the model, and this one ignores it.
    What changes the boxes belongs in `config` or `inference`, where an unknown field is refused.

    Attributes:
        config: What the network is built from. An ONNX file holds the network, and has None.
        fused: Whether the tensors are those of the fused network.
        classes: Each class's id and name, in the order of the network's outputs.
        inference: The steps before and after the network.
        trained_on: Digests of the training images of a set that was divided, which `evaluate`
            leaves out.
        also_trained_on: Digests of its other training images. Fine-tuning holds out none of either.
    """

    KEY: ClassVar[str] = "uavkernels"
    KIND: ClassVar[str] = "weights"
    model_config = ConfigDict(extra="ignore")

    config: dict[str, Any] | None = None
    fused: bool = True
    classes: tuple[Category, ...] = Field(min_length=1)
    inference: InferenceSettings
    trained_on: tuple[str, ...] = ()
    also_trained_on: tuple[str, ...] = ()
