"""Reads images by one rule, for training and prediction alike."""

import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from uavkernels.errors import InputError

BACKGROUND = 114  # The grey that fills an input where there is no image.
MOST_PIXELS = 2**30
SUFFIXES = {".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"}
# Some other formats that Pillow knows run an outside program on the file.
_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]
_GDAL_NO_DATA = 42113
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_DEEP_GREY_WITH_ALPHA = "LA;16B"
_QUARTER_TURNS = {5, 6, 7, 8}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_VALUES_FOR_A_RANGE = 2**25
_one_large_image = threading.Lock()


class _WithoutPillowsLimit:
    """Its limit is below a DOTA scene and holds for the process, so it is lifted only meanwhile."""

    def __init__(self) -> None:
        self._lock, self._readers, self._limit = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                Image.MAX_IMAGE_PIXELS = self._limit


_without_pillows_limit = _WithoutPillowsLimit()


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright by its EXIF tag, in 8-bit RGB. Deeper images are stretched to their own range."""
    image.load()
    # Not Pillow's exif_transpose, which writes the tags again and fails on a camera's odd ones.
    if (turn := _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
        image.info = {}
    if image.mode.startswith(("I", "F")):
        values = np.array(image, dtype=np.float32)
        values[values == _no_data(image)] = np.nan
        image = _stretch(values)
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _no_data(image: Image.Image) -> np.float32:
    """The value that marks a map's empty border: as GDAL's tag states, else the customary one."""
    return np.float32(str(image.getexif().get(_GDAL_NO_DATA, -9999)).strip("\0"))


def _stretch(values: np.ndarray) -> Image.Image:
    """Overwrites `values`, as a large scene leaves no room for copies."""
    rows = values[:: 1 + values.size // _MOST_VALUES_FOR_A_RANGE]
    finite = rows[np.isfinite(rows)]
    if finite.size == 0:
        return Image.fromarray(np.zeros(values.shape, dtype=np.uint8))
    # Not the very extremes, or one dead pixel of a thermal sensor would flatten the rest.
    low, high = np.quantile(finite, [1e-4, 1 - 1e-4], overwrite_input=True)
    if high == low:
        low, high = finite.min(), finite.max()
    np.fmin(np.fmax(values, low, out=values), high, out=values)
    values -= low
    values *= 255 / ((high - low) or 1)
    return Image.fromarray(values.round(out=values).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with _without_pillows_limit, Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(
                    f"{image.width}x{image.height} is over the limit of {MOST_PIXELS:,} pixels"
                )
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def count_pages(path: Path) -> int:
    """Count a file's pictures: the pages of a TIFF, and 1 for any other image."""
    with _opened(path) as image:
        return getattr(image, "n_frames", 1) if image.format == "TIFF" else 1


def read_image(path: Path, page: int = 0) -> Image.Image:
    with _opened(path) as image:
        image.seek(page)
        if image.tile and image.tile[0].args == _DEEP_GREY_WITH_ALPHA:
            image.tile = [image.tile[0]._replace(args="RGBA")]  # Gives its four bytes as they are.
            return to_rgb(_stretch(np.asarray(to_rgb(image)) @ np.array([256, 1, 0], np.float32)))
        if not _DEEP_COLOUR.search(str(image.tile[:1])):
            return to_rgb(image)
        high = np.asarray(to_rgb(image), dtype=np.float32)
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low.
    with _opened(path) as image:
        image.seek(page)
        image.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in image.tile]
        return _stretch(256 * high + np.asarray(to_rgb(image)))


def _other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


def stated_size(path: Path) -> tuple[int, int]:
    """The upright (width, height), from the file's header."""
    with _opened(path) as image:
        return _upright_size(image)


def checked_size(path: Path) -> tuple[int, int]:
    """The upright (width, height), having made sure that the whole file decodes."""
    with _opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            size = _upright_size(image)
            image.draft(None, (1, 1))  # An eighth of the size reads the same bytes, faster.
            image.load()
            return size
        # Threads check many images at once, which large scenes leave no room for.
        with _one_large_image if image.width * image.height > 2**25 else nullcontext():
            image.load()
            size = _upright_size(image)
            image.close()
            return size


def _upright_size(image: ImageFile.ImageFile) -> tuple[int, int]:
    # Pillow turns a TIFF by itself, and its own method for a PNG would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    turned = image.format != "TIFF" and orientation in _QUARTER_TURNS
    return (image.height, image.width) if turned else image.size
