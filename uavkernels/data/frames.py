"""One picture on its way to a detector, wherever its pixels lie."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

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


@dataclass(frozen=True)
class ImageFrame(Frame):
    """Holds a frame whose upright RGB pixels are all in memory."""

    image: Image.Image

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    def read(self, window: Window | None = None) -> Image.Image:
        return self.image if window is None else self.image.crop(window)

    def resized(self, size: tuple[int, int]) -> Frame:
        if size == self.size:
            return self
        return replace(self, image=self.image.resize(size, Image.Resampling.BILINEAR))
