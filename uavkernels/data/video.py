"""Reads and writes video, a frame at a time."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from uavkernels.data.stretch import stretch
from uavkernels.errors import InputError

# Imported where it is used, so that models run where it is not installed.
if TYPE_CHECKING:
    import av

SUFFIXES = {".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2t", ".m2ts", ".m4v", ".mkv", ".mov"}
SUFFIXES |= {".mp4", ".mpeg", ".mpg", ".mts", ".qt", ".ts", ".vob", ".webm", ".wmv"}
# FFmpeg also knows playlists, which would open the files and addresses that they name.
_OPTIONS = {"format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts"}
_TICK = Fraction(1, 90_000)
_LONGEST_PIXEL = 8  # A pixel that is stated to be longer than this is taken as square.
_BT709 = _LIMITED_RANGE = 1  # FFmpeg's numbers for them.


class VideoFrame(NamedTuple):
    """Holds one frame of a video.

    Attributes:
        image: The RGB picture as a player shows it: upright, and with square pixels.
        seconds: Its time since the video began. It rises from frame to frame.
        number: Its place in the video, from 0. Frames lost to damage leave gaps, so the first
            frame that is read need not be number 0.
    """

    image: Image.Image
    seconds: float
    number: int


def read_frames(path: Path) -> Iterator[VideoFrame]:
    """Read a video's frames, as a player shows them.

    Args:
        path: A video file, whose format is known by its content.

    Yields:
        Each frame in turn. Their size may change within a video.

    Raises:
        InputError: The file is no video. If it is damaged or cut off, this is raised after all
            the frames that it still has.
    """
    import av

    from uavkernels.data.video_decoder import Decoder

    count = 0
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise InputError(f"{path} holds no video")
            decoder, screen = Decoder(streams[0], file), _Screen(streams[0])
            for frame, seconds, number in decoder:
                count += 1
                yield VideoFrame(screen.show(frame), seconds, number)
            is_cut = decoder.ends_early()
    except (av.FFmpegError, OSError) as error:
        if count == 0:
            raise InputError(f"{path} cannot be read as a video: {error.strerror}") from None
        is_cut = True
    if is_cut or count == 0:
        raise InputError(f"{path} is cut off: it ends early, after {count} frames")
    if decoder.met_damage():
        raise InputError(f"{path} is damaged or cut off in places; {count} frames were read")


class _Screen:
    """Shows a stream's frames upright, and with square pixels."""

    def __init__(self, stream: "av.VideoStream") -> None:
        self._codec = stream.codec_context
        # The container's word goes before the codec's, which alone can change on the way.
        self._stated_aspect = None
        if stream.sample_aspect_ratio != self._codec.sample_aspect_ratio:
            self._stated_aspect = stream.sample_aspect_ratio
        self._kind: tuple[int, int, int] | None = None
        self._size, self._is_mirrored, self._degrees = (0, 0), False, 0

    def show(self, frame: "av.VideoFrame") -> Image.Image:
        # Not for every frame, as PyAV keeps one whose side data was read until a collection.
        if self._kind != (kind := (frame.width, frame.height, frame.rotation)):
            aspect = self._stated_aspect or self._codec.sample_aspect_ratio or 1
            self._kind, self._size = kind, _shown_size(frame, aspect)
            self._is_mirrored, self._degrees = _placement(frame)
        image = _to_image(frame)
        if image.size != self._size:
            image = image.resize(self._size, Image.Resampling.BICUBIC)
        if self._is_mirrored:
            image = ImageOps.mirror(image)
        return image.rotate(self._degrees, expand=True) if self._degrees else image


def _shown_size(frame: "av.VideoFrame", aspect: Fraction | int) -> tuple[int, int]:
    """Make pixels square by lengthening one side, as shortening would blur small objects."""
    if 1 < aspect <= _LONGEST_PIXEL:
        return round(frame.width * aspect), frame.height
    if 1 / _LONGEST_PIXEL <= aspect < 1:
        return frame.width, round(frame.height / aspect)
    return frame.width, frame.height


def _placement(frame: "av.VideoFrame") -> tuple[bool, int]:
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


def _to_image(frame: "av.VideoFrame") -> Image.Image:
    if frame.format.name.startswith("gray1"):  # A thermal camera's 10 to 16 bits.
        return stretch(frame.to_ndarray(format="gray16le"))
    return Image.fromarray(frame.to_ndarray(format="rgb24"))


class VideoWriter:
    """Writes H.264 in MP4, with each frame at its own time.

    The file is made with the first frame, and is whole only once `close` has returned. Both
    `write` and `close` raise an OSError that names the file if it cannot be written.

    Args:
        path: The file to write.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._stack, self._tick = path, ExitStack(), -1
        self._stream: Any = None
        self._size = (0, 0)
        self._failure: OSError | av.FFmpegError | None = None

    def write(self, image: Image.Image, seconds: float) -> None:
        """Add a frame.

        Args:
            image: An RGB picture. If its size is not the first one's, it is scaled to fit
                between black bars.
            seconds: When it is shown.
        """
        import av

        if self._stream is not None and image.size != self._size:
            image = ImageOps.pad(image, self._size)
        pixels = np.asarray(image)
        if image.height % 2 or image.width % 2:  # The codec needs even sides.
            pixels = np.pad(pixels, [(0, image.height % 2), (0, image.width % 2), (0, 0)], "edge")
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        frame.pts = self._tick = max(self._tick + 1, round(seconds / _TICK))
        frame.time_base = _TICK
        with self._naming_the_file():
            if self._stream is None:
                self._size = image.size
                self._start(frame.width, frame.height)
            self._stream.container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Finish the file. Calling it again does nothing."""
        stream, self._stream = self._stream, None
        with self._naming_the_file(), self._stack:
            if stream is not None:
                stream.container.mux(stream.encode())

    def _start(self, width: int, height: int) -> None:
        import av

        # Python's buffered file raises on a short write, which FFmpeg's own would not notice.
        file = self._stack.enter_context(self.path.open("wb"))
        container = self._stack.enter_context(av.open(file, "w", "mp4"))
        self._stream = container.add_stream(
            "h264",
            options={"crf": "20", "preset": "veryfast", "bf": "0"},
            width=width,
            height=height,
            time_base=_TICK,
        )
        codec = self._stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            # Once a write has failed, PyAV's later errors no longer say why.
            cause: BaseException | None = error
            while isinstance(cause, av.FFmpegError):
                cause = cause.__context__
            self._failure = self._failure or (cause if isinstance(cause, OSError) else error)
            failure = self._failure
            raise OSError(failure.errno, failure.strerror, os.fspath(self.path)) from None
