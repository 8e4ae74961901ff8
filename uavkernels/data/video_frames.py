"""A decoded video frame, of which only the parts that are read become RGB."""

import math
import struct
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageOps

from uavkernels.data.frames import Frame, ImageFrame, Window
from uavkernels.data.stretch import stretch
from uavkernels.errors import InputError

_LONGEST_PIXEL = 8  # A pixel that is stated to be longer than this is taken as square.
# The formats of three planes of bytes, of which a window can be converted by itself.
_PLANAR = {"yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p"}


class Placement(NamedTuple):
    """Says how a player shows a stored frame.

    Attributes:
        size: The width and height at which its pixels are square, before it is turned.
        is_mirrored: Whether it is then mirrored.
        degrees: How far it is then turned to the left.
    """

    size: tuple[int, int]
    is_mirrored: bool
    degrees: int


class Screen:
    """Finds out how to show a stream's frames upright, and with square pixels."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._codec = stream.codec_context
        # The container's word goes before the codec's, which alone can change on the way.
        self._stated_aspect = None
        if stream.sample_aspect_ratio != self._codec.sample_aspect_ratio:
            self._stated_aspect = stream.sample_aspect_ratio
        self._kind: tuple[int, int, int] | None = None
        self._placement = Placement((0, 0), False, 0)

    def place(self, frame: av.VideoFrame) -> Placement:
        """Return the placement of the frame that was decoded last."""
        # Not for every frame, as PyAV keeps one whose side data was read until a collection.
        if self._kind != (kind := (frame.width, frame.height, frame.rotation)):
            aspect = self._stated_aspect or self._codec.sample_aspect_ratio or 1
            self._kind = kind
            self._placement = Placement(_shown_size(frame, aspect), *_orientation(frame))
        return self._placement


def _shown_size(frame: av.VideoFrame, aspect: Fraction | int) -> tuple[int, int]:
    """Make pixels square by lengthening one side, as shortening would blur small objects."""
    if 1 < aspect <= _LONGEST_PIXEL:
        return round(frame.width * aspect), frame.height
    if 1 / _LONGEST_PIXEL <= aspect < 1:
        return frame.width, round(frame.height / aspect)
    return frame.width, frame.height


def _orientation(frame: av.VideoFrame) -> tuple[bool, int]:
    """Return whether to mirror a frame, and by how many degrees then to turn it to the left."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV lists no side data if any is of a kind that it has no name for.
        return False, frame.rotation
    if matrix is None:
        return False, 0
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    is_mirrored = a * d < b * c
    if is_mirrored:
        a, b = -a, -b
    return is_mirrored, -round(math.degrees(math.atan2(b, a)))


@dataclass(frozen=True)
class DecodedFrame(Frame):
    """Holds a frame as the decoder gave it.

    A window of common 8-bit video is converted by itself. A frame that must be turned or
    stretched, or that has another format, is converted whole when it is first read.
    """

    stored: av.VideoFrame
    placement: Placement

    @property
    def size(self) -> tuple[int, int]:
        return self.placement.size if self._converts_in_parts else self._image.size

    def read(self, window: Window | None = None) -> Image.Image:
        if window in (None, (0, 0, *self.size)):
            return self._image
        assert window is not None
        return Image.fromarray(self.pixels(window))

    def pixels(self, window: Window) -> np.ndarray:
        if not self._converts_in_parts:
            return ImageFrame(self._image).pixels(window)
        if window == (0, 0, *self.size):
            return self._whole
        left, top, right, bottom = window
        # Two pixels each way may share their colour, so the part has even edges.
        x, y = left - left % 2, top - top % 2
        part = av.VideoFrame(
            right + right % 2 - x, bottom + bottom % 2 - y, self.stored.format.name
        )
        part.colorspace, part.color_range = self.stored.colorspace, self.stored.color_range
        for own, whole in zip(_planes(part), self._planes, strict=True):
            row = y * whole.shape[0] // self.stored.height
            column = x * whole.shape[1] // self.stored.width
            own[:] = whole[row : row + own.shape[0], column : column + own.shape[1]]
        rgb = self._to_rgb(part, threads=1)
        return rgb[top - y : bottom - y, left - x : right - x]

    def resized(self, size: tuple[int, int]) -> Frame:
        return self if size == self.size else self.converted().resized(size)

    def reduced(self, factor: int) -> Frame:
        return self.converted().reduced(factor)

    def brightness(self, factor: int) -> np.ndarray:
        if not self._converts_in_parts:
            return super().brightness(factor)
        # Where it can, this reads every other row, as the time goes into fetching them.
        luma, step = self.stored.planes[0], 1 if factor % 2 else 2
        size, stride = (luma.width, luma.height // step), luma.line_size * step
        rows = Image.frombuffer("L", size, _bytes_of(luma), "raw", "L", stride, 1)
        return np.asarray(rows.reduce((factor, factor // step)))

    def converted(self) -> ImageFrame:
        """Return the same frame with all of its RGB pixels in memory."""
        return ImageFrame(self._image, path=self.path, number=self.number, seconds=self.seconds)

    def _to_rgb(self, frame: av.VideoFrame, threads: int) -> np.ndarray:
        try:
            return frame.to_ndarray(format="rgb24", threads=threads)
        except av.FFmpegError as error:
            message = f"{self.path} has colours that cannot be converted: {error.strerror}"
            raise InputError(message) from None

    @cached_property
    def _converts_in_parts(self) -> bool:
        stored = self.stored
        return (
            stored.format.name in _PLANAR
            and self.placement == ((stored.width, stored.height), False, 0)
            and stored.width % 2 == stored.height % 2 == 0
            and stored.planes[0].line_size > 0  # Otherwise its rows are stored from the bottom up.
        )

    @cached_property
    def _planes(self) -> list[np.ndarray]:
        return _planes(self.stored)

    @cached_property
    def _whole(self) -> np.ndarray:
        return self._to_rgb(self.stored, threads=0)  # As many as there are cores.

    @cached_property
    def _image(self) -> Image.Image:
        if self.stored.format.name.startswith("gray1"):  # A thermal camera's 10 to 16 bits.
            image = stretch(self.stored.to_ndarray(format="gray16le"))
        else:
            image = Image.fromarray(self._whole)
        size, is_mirrored, degrees = self.placement
        if image.size != size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        if is_mirrored:
            image = ImageOps.mirror(image)
        return image.rotate(degrees, expand=True) if degrees else image


def _planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return views of a frame's planes of bytes, each as (rows, columns)."""
    return [
        _bytes_of(plane).reshape(-1, plane.line_size)[: plane.height, : plane.width]
        for plane in frame.planes
    ]


def _bytes_of(plane: av.video.plane.VideoPlane) -> np.ndarray:
    return np.frombuffer(memoryview(plane), np.uint8)
