"""Reads images by one rule, for training and prediction alike."""

import math
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from uavkernels.data import tiff_pages
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.data.stretch import stretch
from uavkernels.errors import InputError

BACKGROUND = 114  # The grey that fills an input where there is no image.
MOST_PIXELS = 2**30
SUFFIXES = {".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"}
# Some other formats that Pillow knows run an outside program on the file.
_PILLOW_FORMATS = ["JPEG", "PNG", "BMP", "WEBP"]
_GDAL_NO_DATA = 42113
# A PNG's bit depth and colour type, for 16 bits of colour, grey with alpha and colour with alpha.
_DEEP_PNG_KINDS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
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
_LARGE_IMAGE_PIXELS = 2**25
_one_large_image = threading.Lock()


class _WithoutPillowsLimit:
    """Lifts Pillow's limit, which is below a DOTA scene, only while we read: it is global."""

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


def read_image(path: Path, page: int = 0, bands: Sequence[int] | None = None) -> Image.Image:
    """Read an image file, whose format is known by its content.

    Args:
        path: A JPEG, PNG, TIFF, BMP or WebP file.
        page: Which of a TIFF's pages to read, from 0.
        bands: Which of a TIFF's bands are grey, or red, green and blue, counted from 1.

    Returns:
        The upright picture in 8-bit RGB. A deeper one is stretched to its own range.

    Raises:
        InputError: The file is no such image, is damaged, or is over the limit of pixels.
    """
    with naming(path):
        if is_tiff(path):
            return _read_tiff(path, find_page(path, page), bands)
        if page != 0:
            raise ValueError(f"it has only page 0, not page {page}")
        if _is_deep_png(path):
            return _read_deep_png(path)
        with _open_with_pillow(path) as image:
            return _convert(image)


def count_pages(path: Path) -> int:
    """Count the pictures in an image file.

    Args:
        path: A JPEG, PNG, TIFF, BMP or WebP file.

    Returns:
        A TIFF's pages, less its overviews, masks and thumbnails, or 1 for any other file. The
        place where a TIFF breaks off counts as a page, which `read_image` reports as cut off.
    """
    with naming(path):
        if not is_tiff(path):
            return 1
        contents = tiff_pages.list_pages(path)
        return len(contents.pages) + contents.is_cut


def read_georeference(path: Path, page: int = 0) -> RasterGeoreference | None:
    """Return where a GeoTIFF's page lies on the map, or None for any other image."""
    with naming(path):
        if not is_tiff(path):
            return None
        found = find_page(path, page)
        # The transform is of the stored pixels, and not of the picture that is turned upright.
        if not found.is_on_map or found.orientation in _TO_UPRIGHT:
            return None
        from uavkernels.data import tiff

        return tiff.read_georeference(path, found)


def count_animation_frames(path: Path) -> int:
    """Return how many frames an animated PNG or WebP has, or 1 for any other image."""
    with naming(path):
        if not _header(path).startswith((b"\x89PNG", b"RIFF")):
            return 1
        with _open_with_pillow(path) as image:
            return getattr(image, "n_frames", 1)


def stated_size(path: Path) -> tuple[int, int]:
    """Return the upright width and height of a file's first picture, from its header."""
    with naming(path):
        if is_tiff(path):
            page = find_page(path, 0)
            check_limit(page.size)
            return _upright_size(page.size, page.orientation)
        with _open_with_pillow(path) as image:
            return _upright_size(image.size, _stated_orientation(image))


def count_pixels(path: Path, page: int = 0) -> int:
    """Return how many pixels a page of an image file has, from its header."""
    with naming(path):
        if is_tiff(path):
            return math.prod(find_page(path, page).size)
        with _open_with_pillow(path) as image:
            return math.prod(image.size)


def checked_size(path: Path) -> tuple[int, int]:
    """Return the upright width and height of a file's first picture, having decoded all of it."""
    with naming(path):
        if is_tiff(path):
            page = find_page(path, 0)
            with _room_for(page.size):
                return _read_tiff(path, page).size
        with _open_with_pillow(path) as image:
            size = image.size
            image.draft(None, (1, 1))  # A JPEG at an eighth of the size reads the same, faster.
            with _room_for(image.size):
                image.load()
                return _upright_size(size, _stated_orientation(image))


def to_rgb(image: Image.Image) -> Image.Image:
    """Apply the rule of `read_image` to an image in memory.

    Pillow loses the depth or the meaning of some TIFFs and PNGs. If it opened one of those from
    a path, and the pixels are unchanged, the file is read instead.

    Args:
        image: A Pillow image in any mode.

    Returns:
        The upright picture in 8-bit RGB, which may be `image` itself.
    """
    filename = getattr(image, "filename", None)
    if image.format in ("TIFF", "PNG") and filename and os.path.isfile(filename):
        path = Path(os.fsdecode(filename))
        with naming(path):
            if _is_deep_png(path) and _is_unchanged(image, path):
                return read_image(path)
            if is_tiff(path) and _is_unchanged(image, path):
                for page in tiff_pages.list_pages(path).pages:
                    if page.directory == image.tell():
                        return _read_tiff(path, page)
    return _convert(image)


def _is_unchanged(image: Image.Image, path: Path) -> bool:
    """Return whether an image still has the pixels that Pillow reads from its file."""
    try:
        with _without_pillows_limit, Image.open(path, formats=["TIFF", "PNG"]) as stored:
            stored.seek(image.tell())
            stored.load()
            image.load()
            if (stored.mode, stored.size) != (image.mode, image.size):
                return False
            return (stored.getpalette(), stored.tobytes()) == (image.getpalette(), image.tobytes())
    except (OSError, EOFError):  # The file has been replaced.
        return False


def _convert(image: Image.Image) -> Image.Image:
    image.load()
    tags = image.getexif()
    # Not Pillow's exif_transpose, which writes the tags again and fails on a camera's odd ones.
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    if image.mode.startswith(("I", "F")):
        stated = tags.get(_GDAL_NO_DATA, image.info.get("transparency"))
        no_data = None if stated is None else float(str(stated).strip("\0"))
        image = stretch(np.asarray(image), no_data=no_data)
    elif image.mode in ("P", "RGBa"):
        image = image.convert("RGBA")
    return _turn_upright(image if image.mode == "RGB" else image.convert("RGB"), orientation)


def _turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation not in _TO_UPRIGHT:
        return image
    image = image.transpose(_TO_UPRIGHT[orientation])
    image.info = {}  # Or it would be turned again.
    return image


def _upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in _QUARTER_TURNS else size


def _stated_orientation(image: Image.Image) -> int:
    # A PNG's own method would decode the pixels, to look for tags behind them.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn what a decoder raises into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def check_limit(size: tuple[int, int]) -> None:
    """Raise ValueError for a picture that is too large to be held whole."""
    if size[0] * size[1] > MOST_PIXELS:
        raise ValueError(f"{size[0]}x{size[1]} is over the limit of {MOST_PIXELS:,} pixels")


def _room_for(size: tuple[int, int]) -> AbstractContextManager[object]:
    """Let large scenes take turns, as threads check many images at once."""
    return _one_large_image if size[0] * size[1] > _LARGE_IMAGE_PIXELS else nullcontext()


@contextmanager
def _open_with_pillow(path: Path) -> Iterator[Image.Image]:
    with _without_pillows_limit, Image.open(path, formats=_PILLOW_FORMATS) as image:
        check_limit(image.size)
        yield image


def _header(path: Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(26)


def is_tiff(path: Path) -> bool:
    """Return whether a file starts as a TIFF does."""
    return _header(path).startswith(tiff_pages.SIGNATURES)


def _is_deep_png(path: Path) -> bool:
    header = _header(path)
    return header.startswith(b"\x89PNG") and header[24:] in _DEEP_PNG_KINDS


def find_page(path: Path, number: int) -> tiff_pages.Page:
    """Return a TIFF's page, or raise ValueError if it has no such page."""
    pages, is_cut = tiff_pages.list_pages(path)
    if is_cut and number >= len(pages):
        raise ValueError(f"it is cut off or damaged after {len(pages)} pages")
    if not 0 <= number < len(pages):
        raise ValueError(f"it has pages 0 to {len(pages) - 1}, not page {number}")
    return pages[number]


def _read_tiff(
    path: Path, page: tiff_pages.Page, bands: Sequence[int] | None = None
) -> Image.Image:
    from uavkernels.data import tiff

    check_limit(page.size)
    return _turn_upright(tiff.read_page(path, page, bands), page.orientation)


def _read_deep_png(path: Path) -> Image.Image:
    from uavkernels.data import tiff

    with _open_with_pillow(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    del image  # Pillow may have decoded it, in search of the tag.
    return _turn_upright(tiff.read_deep_png(path), orientation)
