"""One picture on its way to a detector, wherever its pixels lie."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uavkernels.data.georeference import Georeference, RasterGeoreference

Window = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.
Colour = tuple[int, int, int]

RESOLUTION_TOLERANCE = 1.1  # Pixels within this factor of the wanted size are left as they are.
MOST_ENLARGEMENT = 8  # Of a raster. Beyond this, nothing is left of the objects.
_FEW_PIXELS = 2**17  # Up to here, a copy is over before another thread could take its turn.
_STRIP = 32  # The rows that are worked on at a time, so that they stay in the cache.


@dataclass(frozen=True, kw_only=True)
class Frame(ABC):
    """Stands for an image, a page or a video's frame, whose pixels are read a window at a time.

    Attributes:
        path: The file that it is from, or None for a picture in memory.
        number: Its place among the frames or pages of its source, from 0.
        seconds: Its time since its video began, and 0 for any other picture.
        is_whole_file: Whether its file holds this one picture and no other.
        georeference: Where its pixels lie on the ground, if that is known.
        block: The width and height of the pieces in which its file holds it, or None if all its
            pixels are in memory.
        fill_colours: The colours of pixels that may hold no data.
        overview: A small picture of the whole, which a scan by sections fills in as it goes.
    """

    path: Path | None = None
    number: int = 0
    seconds: float = 0.0
    is_whole_file: bool = False
    georeference: Georeference | None = None
    block: tuple[int, int] | None = None
    fill_colours: tuple[Colour, ...] = ()
    overview: Image.Image | None = None

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """Return the upright picture's width and height."""

    @abstractmethod
    def read(self, window: Window | None = None) -> Image.Image:
        """Read a part of the picture.

        Args:
            window: The part's left, top, right and bottom, in pixels. By default it is the whole.

        Returns:
            Upright RGB pixels, which the caller must not change.
        """

    @abstractmethod
    def resized(self, size: tuple[int, int]) -> "Frame":
        """Return the same picture at another size.

        Args:
            size: The new width and height.

        Returns:
            A frame whose windows are in pixels of that size.
        """

    def pixels(self, window: Window) -> np.ndarray:
        """Read a part of the picture as an array.

        Args:
            window: The part's left, top, right and bottom, in pixels.

        Returns:
            Upright RGB pixels as uint8 (H, W, 3), which the caller must not change.
        """
        return np.asarray(self.read(window))

    def read_into(self, pixels: np.ndarray, window: Window) -> None:
        """Read a part of the picture into an array, which may be a view of a larger one.

        Args:
            pixels: uint8 (H, W, 3) of the window's size, which is filled.
            window: The part's left, top, right and bottom, in pixels.
        """
        pixels[...] = self.pixels(window)

    def is_stored(self, window: Window) -> bool:
        """Tell without reading whether a part of the picture may hold anything.

        Args:
            window: The part's left, top, right and bottom, in pixels.

        Returns:
            False if it lies in blocks that a sparse file leaves out.
        """
        return True

    def holds_data(self, window: Window) -> np.ndarray:
        """Find the pixels that have none of the fill colours.

        Args:
            window: The left, top, right and bottom of a part of the picture, in pixels.

        Returns:
            Booleans (H, W).
        """
        # One number for each pixel is compared many times faster than its three bands.
        packed = np.asarray(self.read(window).convert("RGBA")).view("<u4")[..., 0]
        holds = np.ones(packed.shape, bool)
        for colour in self.fill_colours:
            holds &= packed != int.from_bytes([*colour, 255], "little")
        return holds

    def is_empty(self, window: Window) -> bool:
        """Tell whether a part of the picture has nothing but the fill colours.

        Args:
            window: The part's left, top, right and bottom, in pixels.

        Returns:
            True if there is no need to scan it.
        """
        if not self.fill_colours:
            return False
        left, top, right, bottom = window
        usual_row = np.tile(np.array(self.fill_colours[0], np.uint8), (right - left, 1))
        for y in range(top, bottom, _STRIP):
            strip = left, y, right, min(y + _STRIP, bottom)
            # The first test is the quicker by far, and settles most empty strips.
            if (self.pixels(strip) != usual_row).any() and self.holds_data(strip).any():
                return False
        return True

    def pixel_size(self) -> tuple[float, float] | None:
        """Return the metres of a raster's pixel along x and y, or None for any other picture."""
        # A photo's pixels have no one size, and its altitude is too rough to scale it by.
        if not isinstance(self.georeference, RasterGeoreference):
            return None
        metres = self.georeference.metres_per_pixel((self.size[0] / 2, self.size[1] / 2))
        return metres if min(metres) > 0 and math.isfinite(sum(metres)) else None

    def size_at(self, metres: float) -> tuple[int, int]:
        """Return the width and height at which a raster's pixels are squares of so many metres.

        Args:
            metres: The side of a pixel on the ground.

        Returns:
            The frame's own size if it is near enough, or if it is no raster.
        """
        factors = np.divide(self.pixel_size() or metres, metres)
        if np.all(np.abs(np.log(factors)) <= math.log(RESOLUTION_TOLERANCE)):
            return self.size
        width, height = (max(1, round(side)) for side in factors * self.size)
        return width, height

    def reduced(self, factor: int) -> "Frame":
        """Return the picture shrunk by a whole factor.

        Args:
            factor: The side of the square of pixels that becomes one.

        Returns:
            A frame whose sides are this one's over the factor, rounded up.
        """
        width, height = (math.ceil(side / factor) for side in self.size)
        return self.resized((width, height))

    def brightness(self, factor: int) -> np.ndarray:
        """Read the whole picture in grey, shrunk by a whole factor.

        Args:
            factor: The side of the square of pixels that becomes one.

        Returns:
            uint8 (H, W), with the sides of `reduced`.
        """
        return np.asarray(self.reduced(factor).read().convert("L"))

    def in_memory(self) -> "ImageFrame":
        """Return the frame with all its pixels read, so that it no longer needs its file."""
        return ImageFrame(
            self.read(),
            path=self.path,
            number=self.number,
            seconds=self.seconds,
            is_whole_file=self.is_whole_file,
            georeference=self.georeference,
            fill_colours=self.fill_colours,
        )

    def _georeference_at(self, size: tuple[int, int]) -> Georeference | None:
        """Return the georeference of a resized copy. Only a raster's copy has one."""
        if not isinstance(self.georeference, RasterGeoreference):
            return None
        return self.georeference.scaled(*np.divide(size, self.size).tolist())


class UnreadFrame(NamedTuple):
    """Stands for a frame that is yet to be decoded, which any thread may do.

    Attributes:
        read: Returns the frame, or raises InputError.
        count_pixels: Tells how large it is without decoding it, or raises InputError.
        path: The file that it is from, or None for a picture in memory.
    """

    read: Callable[[], Frame]
    count_pixels: Callable[[], int]
    path: Path | None = None


@dataclass(frozen=True)
class ImageFrame(Frame):
    """Holds a frame whose upright RGB pixels are all in memory."""

    image: Image.Image

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def read(self, window: Window | None = None) -> Image.Image:
        return self.image if window in (None, (0, 0, *self.size)) else self.image.crop(window)

    def read_into(self, pixels: np.ndarray, window: Window) -> None:
        height, width, _ = pixels.shape
        if height * width <= _FEW_PIXELS or self.image.mode != "RGB":
            return super().read_into(pixels, window)
        # NumPy's own way goes through `tobytes`, which holds Python's lock. These copies free it.
        padded = np.empty((height, width, 4), np.uint8)  # As Pillow holds RGB.
        shared = Image.frombuffer("RGBX", (width, height), padded, "raw", "RGBX", 0, 1)
        left, top = window[:2]
        self.image.load()
        shared.im.paste(self.image.im, (-left, -top, self.size[0] - left, self.size[1] - top))
        for band in range(3):  # Four times quicker than all three at once.
            pixels[..., band] = padded[..., band]

    def resized(self, size: tuple[int, int]) -> Frame:
        if size == self.size:
            return self
        return self._with_image(self.image.resize(size, Image.Resampling.BILINEAR))

    def reduced(self, factor: int) -> Frame:
        return self._with_image(self.image.reduce(factor))

    def _with_image(self, image: Image.Image) -> Frame:
        return replace(self, image=image, georeference=self._georeference_at(image.size))


@dataclass(frozen=True, eq=False)
class ArrayFrame(Frame):
    """Holds a frame as uint8 (H, W, 3), whose windows reach a network with a single copy."""

    array: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[0]

    def pixels(self, window: Window) -> np.ndarray:
        left, top, right, bottom = window
        return self.array[top:bottom, left:right]

    def read(self, window: Window | None = None) -> Image.Image:
        return Image.fromarray(self.array if window is None else self.pixels(window))

    def resized(self, size: tuple[int, int]) -> Frame:
        if size == self.size:
            return self
        return self._with_array(np.asarray(self.read().resize(size, Image.Resampling.BILINEAR)))

    def reduced(self, factor: int) -> Frame:
        # In strips, as Pillow's copy of the whole would be larger than the array itself.
        strips = np.split(self.array, range(_STRIP * factor, len(self.array), _STRIP * factor))
        small = [np.asarray(Image.fromarray(strip).reduce(factor)) for strip in strips]
        return self._with_array(np.vstack(small))

    def _with_array(self, array: np.ndarray) -> Frame:
        size = array.shape[1], array.shape[0]
        return replace(self, array=array, georeference=self._georeference_at(size))


@dataclass(frozen=True)
class EnlargedFrame(Frame):
    """Enlarges another frame a window at a time, as the whole might not fit in memory."""

    original: Frame
    new_size: tuple[int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.new_size

    def read(self, window: Window | None = None) -> Image.Image:
        window = window or (0, 0, *self.size)
        return resample(self.original.read, self.original.size, self.size, window)

    def resized(self, size: tuple[int, int]) -> Frame:
        if size[0] > self.original.size[0]:
            return replace(self, new_size=size)
        return self.original.resized(size)


def resample(
    read: Callable[[Window], Image.Image],
    size: tuple[int, int],
    new_size: tuple[int, int],
    window: Window,
) -> Image.Image:
    """Make a window of a resized picture, from no more of the picture than that needs.

    Args:
        read: Reads a window of the picture.
        size: The picture's width and height.
        new_size: Those of the resized picture.
        window: The part of the resized picture to make.

    Returns:
        The pixels that resizing the whole would give there.
    """
    if size == new_size:
        return read(window)
    box = np.multiply(window, size * 2) / (new_size * 2)
    # The pixels at the window's edges are mixed from those beyond it too.
    reach = np.ceil(np.divide(size, new_size))
    low = np.maximum(np.floor(box[:2]) - reach, 0).astype(int)
    high = np.minimum(np.ceil(box[2:]) + reach, size).astype(int)
    around = read((*low.tolist(), *high.tolist()))
    sides = window[2] - window[0], window[3] - window[1]
    return around.resize(sides, Image.Resampling.BILINEAR, tuple(box - np.tile(low, 2)))
