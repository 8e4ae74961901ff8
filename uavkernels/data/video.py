"""Reads and writes video, a frame at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from uavkernels.data.images import to_rgb
from uavkernels.errors import InputError

# Imported where it is used, so that models run where it is not installed.
if TYPE_CHECKING:
    import av

SUFFIXES = {".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts"}
SUFFIXES |= {".3g2", ".3gp", ".asf", ".f4v", ".flv", ".m2t", ".mxf", ".ogv", ".qt", ".vob"}
SUFFIXES |= {".webm", ".wmv"}
# FFmpeg also knows playlists, which would open the files and addresses that they name.
_OPTIONS = {"format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts,mxf,ogg"}
_TICK = Fraction(1, 90_000)
_USUAL_RATE = 25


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
    """Upright RGB frames, with their seconds since the first.

    A file that ends early gives those that it has, and then an error.
    """
    import av

    count, seconds = 0, 0.0
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace") as container,
        ):
            if not container.streams.video:
                raise InputError(f"{path} holds no video")
            stream = container.streams.video[0]
            step = 1 / float(stream.guessed_rate or _USUAL_RATE)
            first, packets, end, damaged = None, 0, 0.0, False
            for packet in container.demux(stream):
                packets += packet.size > 0
                damaged |= packet.is_corrupt
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # Later frames may well be whole.
                    damaged = True
                    continue
                for frame in frames:
                    time = count * step if frame.time is None else frame.time
                    first = time if first is None else first
                    damaged |= frame.is_corrupt
                    count, seconds = count + 1, time - first
                    end = time + (float(frame.duration * (frame.time_base or 0)) or step)
                    yield VideoFrame(_to_image(frame), seconds, count - 1)
            is_cut = _ends_early(container, stream, packets, end)
    except (av.FFmpegError, OSError) as error:
        if count == 0:
            raise InputError(f"{path} cannot be read as a video: {error.strerror}") from None
        is_cut = True
    if is_cut or count == 0:
        raise InputError(f"{path} is cut off: it ends early, after {count} frames")
    if damaged:
        raise InputError(f"{path} is damaged or cut off in places; {count} frames were read")


def _ends_early(container: Any, stream: Any, packets: int, seconds: float) -> bool:
    """By its stated count of frames or length. An AVI counts frames that it does not store."""
    if stream.frames and container.format.name != "avi":
        if packets >= stream.frames or stream.duration is None:
            return packets < stream.frames
        # A lossless trim also counts the frames that it hides.
        stated = float(stream.duration * stream.time_base)
    elif stream.frames:
        stated = float(stream.frames * stream.time_base)
    elif "DURATION" in stream.metadata:
        hours, minutes, rest = map(float, stream.metadata["DURATION"].split(":"))
        stated = 3600 * hours + 60 * minutes + rest
    else:
        return False
    return seconds < stated - 0.1


def _to_image(frame: "av.VideoFrame") -> Image.Image:
    if frame.format.name.startswith("gray1"):  # A thermal camera's 10 to 16 bits.
        image = to_rgb(Image.fromarray(frame.to_ndarray(format="gray16le")))
    else:
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


class VideoWriter:
    """H.264 in MP4, with each frame at its own time. The file is made with the first frame."""

    def __init__(self, path: Path) -> None:
        self.path, self._stack, self._tick = path, ExitStack(), -1
        self._stream: Any = None

    def close(self) -> None:
        with self._stack:
            if self._stream is not None:
                self._stream.container.mux(self._stream.encode())

    def write(self, image: Image.Image, seconds: float) -> None:
        import av

        # The codec needs even sides.
        margins = (0, image.height % 2), (0, image.width % 2), (0, 0)
        pixels = np.pad(np.asarray(image), margins, "edge")
        if self._stream is None:
            file = self._stack.enter_context(self.path.open("wb"))
            container = self._stack.enter_context(av.open(file, "w", "mp4"))
            self._stream = container.add_stream(
                "h264",
                options={"crf": "20", "preset": "veryfast", "bf": "0"},
                width=pixels.shape[1],
                height=pixels.shape[0],
                time_base=_TICK,
            )
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts = self._tick = max(self._tick + 1, round(seconds / _TICK))
        frame.time_base = _TICK
        self._stream.container.mux(self._stream.encode(frame))
