"""A window of a raster that stands for one image of a split."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from uavkernels.data.boxes import centre
from uavkernels.data.frames import Frame, Window
from uavkernels.data.ground.cells import Area
from uavkernels.data.images import BACKGROUND


@dataclass(frozen=True, eq=False)
class Patch:
    """Says where an image's pixels lie, and which of them count.

    Attributes:
        raster_id: What result files call the raster.
        raster_size: Its own width and height.
        resampled: The raster at the model's ground resolution.
        window: The image, in the pixels of `resampled`.
        area: The ground that is trained on or scored. The rest is only there to be looked at.
        is_masked: Whether the rest is greyed out as it is read, so that training never sees it.
        record: The text by which weights remember this ground.
    """

    raster_id: str
    raster_size: tuple[int, int]
    resampled: Frame
    window: Window
    area: Area
    is_masked: bool
    record: str

    @property
    def size(self) -> tuple[int, int]:
        """Return the image's width and height."""
        left, top, right, bottom = self.window
        return right - left, bottom - top

    @property
    def used_pixels(self) -> float:
        """Return how many of the image's pixels lie in the area."""
        return self.area.pixels * float(self._scale().prod())

    def from_raster(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (N, 4) boxes from the raster's own pixels to the image's."""
        return boxes * np.tile(self._scale(), 2) - self.window[:2] * 2

    def to_raster(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (N, 4) boxes from the image's pixels to the raster's own."""
        return (boxes + self.window[:2] * 2) / np.tile(self._scale(), 2)

    def holds(self, boxes: np.ndarray) -> np.ndarray:
        """Return which of (N, 4) boxes in the image have their centres in the area."""
        return self.area.covers(*centre(self.to_raster(boxes)).T)

    def outside(self) -> Image.Image:
        """Return a mask of the image's pixels that lie outside the area."""
        (left, top, right, bottom), (x_scale, y_scale) = self.window, self._scale()
        x, y = (np.arange(left, right) + 0.5) / x_scale, (np.arange(top, bottom) + 0.5) / y_scale
        return Image.fromarray(~self.area.covers(x, y[:, None]))

    def read(self) -> Image.Image:
        """Return the image's RGB pixels, which the caller may change."""
        image = self.resampled.read(self.window).copy()
        if self.is_masked:
            image.paste((BACKGROUND,) * 3, mask=self.outside())
        return image

    def _scale(self) -> np.ndarray:
        return np.divide(self.resampled.size, self.raster_size)
