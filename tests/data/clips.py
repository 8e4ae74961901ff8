"""Writes small videos whose frames show their own numbers."""

import struct
from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT = 96, 64
_SCENERY = np.random.default_rng(0).integers(0, 256, (HEIGHT, 400, 3), dtype=np.uint8)
_OPTIONS = {"h264": {"bf": "3", "x264-params": "b-adapt=0:scenecut=0"}, "mjpeg": {}, "wmv2": {}}


def numbered_frame(number):
    pixels = _SCENERY[:, 2 * number : 2 * number + WIDTH].copy()
    for bit in range(8):
        pixels[:16, 12 * bit : 12 * bit + 12] = 255 * (number >> bit & 1)
    return av.VideoFrame.from_ndarray(pixels, "rgb24")


def shown_number(image):
    return sum((image.getpixel((12 * bit + 6, 8))[1] > 128) << bit for bit in range(8))


def write_frames(path, frames, codec="h264", rate=25, milliseconds=None, **attributes):
    """Write with B-frames where the codec has them, and a key frame in every ten."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, {"g": "10", **_OPTIONS.get(codec, {"bf": "2"})})
        stream.width, stream.height, stream.bit_rate = frames[0].width, frames[0].height, 10**6
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        if milliseconds is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
            for frame, time in zip(frames, milliseconds, strict=True):
                frame.pts, frame.time_base = int(time), Fraction(1, 1000)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def write_numbered(path, count, *arguments, **options):
    return write_frames(path, list(map(numbered_frame, range(count))), *arguments, **options)


def overwrite(path, start, share):
    """Replace a share of a file's bytes with zeros."""
    content = bytearray(path.read_bytes())
    first, length = int(start * len(content)), int(share * len(content))
    content[first : first + length] = bytes(length)
    path.write_bytes(content)


def set_display_matrix(path, a, b, c, d):
    """Make an MP4 or MOV show the point (x, y) at (ax + cy, bx + dy)."""
    content = bytearray(path.read_bytes())
    numbers = [65536 * number for number in (a, b, 0, c, d)]
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, *numbers)
    path.write_bytes(content)
