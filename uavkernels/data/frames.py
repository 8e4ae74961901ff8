"""One picture on its way to a detector, wherever its pixels lie."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

Window = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.


@dataclass(frozen=True, kw_only=True)
class Frame(ABC):
    """Stands for an image, a page or a video's frame, whose pixels are read a window at a time.

    Attributes:
        path: The file that it is from, or None for a picture in memory.
        number: Its place among the frames or pages of its source, from 0.
        seconds: Its time since its video began, and 0 for any other picture.
        is_whole_file: Whether its file holds this one picture and no other.
    """

    path: Path | None = None
    number: int = 0
    seconds: float = 0.0
    is_whole_file: bool = False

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


@dataclass(frozen=True)
class ImageFrame(Frame):
    """Holds a frame whose upright RGB pixels are all in memory."""

    image: Image.Image

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def read(self, window: Window | None = None) -> Image.Image:
        return self.image if window in (None, (0, 0, *self.size)) else self.image.crop(window)

    def resized(self, size: tuple[int, int]) -> Frame:
        if size == self.size:
            return self
        return replace(self, image=self.image.resize(size, Image.Resampling.BILINEAR))

    def reduced(self, factor: int) -> Frame:
        return replace(self, image=self.image.reduce(factor))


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
        box = np.multiply(window, self.original.size * 2) / (self.size * 2)
        # The pixels at the window's edges are mixed from those beyond it too.
        low = np.maximum(np.floor(box[:2]) - 1, 0).astype(int)
        high = np.minimum(np.ceil(box[2:]) + 1, self.original.size).astype(int)
        around = self.original.read((*low.tolist(), *high.tolist()))
        size = window[2] - window[0], window[3] - window[1]
        return around.resize(size, Image.Resampling.BILINEAR, tuple(box - np.tile(low, 2)))

    def resized(self, size: tuple[int, int]) -> Frame:
        if size[0] > self.original.size[0]:
            return replace(self, new_size=size)
        return self.original.resized(size)
