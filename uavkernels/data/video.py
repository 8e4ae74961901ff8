"""Reads and writes video, a frame at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from uavkernels.errors import InputError

# Imported where it is used, so that models run where it is not installed.
if TYPE_CHECKING:
    import av

    from uavkernels.data.video_frames import DecodedFrame

SUFFIXES = {".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2t", ".m2ts", ".m4v", ".mkv", ".mov"}
SUFFIXES |= {".mp4", ".mpeg", ".mpg", ".mts", ".qt", ".ts", ".vob", ".webm", ".wmv"}
# FFmpeg also knows playlists, which would open the files and addresses that they name.
FORMATS = "asf,avi,flv,matroska,mov,mpeg,mpegts"
_OPTIONS = {"format_whitelist": FORMATS}
_FRAGMENTS = {"movflags": "empty_moov+default_base_moof+skip_trailer", "frag_duration": "1000000"}
_TICK = Fraction(1, 90_000)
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
    for frame in decode_frames(path):
        yield VideoFrame(frame.read(), frame.seconds, frame.number)


def decode_frames(path: Path) -> Iterator["DecodedFrame"]:
    """Yield the frames of `read_frames`, but convert none of their pixels until they are read."""
    import av

    from uavkernels.data.video_decoder import Decoder
    from uavkernels.data.video_frames import DecodedFrame, Screen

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
            decoder, screen = Decoder(streams[0], file), Screen(streams[0])
            for frame, seconds, number in decoder:
                count += 1
                placement = screen.place(frame)
                yield DecodedFrame(frame, placement, path=path, number=number, seconds=seconds)
            is_cut = decoder.ends_early()
    except (av.FFmpegError, OSError) as error:
        if count == 0:
            raise InputError(f"{path} cannot be read as a video: {error.strerror}") from None
        is_cut = True
    if is_cut or count == 0:
        raise InputError(f"{path} is cut off: it ends early, after {count} frames")
    if decoder.met_damage():
        raise InputError(f"{path} is damaged or cut off in places; {count} frames were read")


class VideoWriter:
    """Writes H.264 in MP4, with each frame at its own time.

    The file is made with the first frame, and is whole only once `close` has returned. Both
    `write` and `close` raise an OSError that names the file if it cannot be written.

    Args:
        path: The file to write.
        in_fragments: Whether each second is written with an index of its own. Such a file plays
            before it is closed, and no index of all its frames grows in memory.
    """

    def __init__(self, path: Path, *, in_fragments: bool = False) -> None:
        self.path, self._stack, self._tick = path, ExitStack(), -1
        self._options = _FRAGMENTS if in_fragments else {}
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
        container = self._stack.enter_context(av.open(file, "w", "mp4", self._options))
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
