"""Reads images by one rule, for training and prediction alike."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from uavkernels.errors import InputError

BACKGROUND = 114  # The grey that fills an input where there is no image.
SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
# Some other formats that Pillow knows run an outside program on the file.
_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]
_GDAL_NO_DATA = 42113
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_QUARTER_TURNS = {5, 6, 7, 8}


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright by its EXIF tag, in 8-bit RGB. Deeper images are stretched to their own range."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, dtype=np.float32)
        image = Image.fromarray(_stretch(np.where(values == _no_data(image), np.nan, values)))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _no_data(image: Image.Image) -> np.float32:
    """The value that marks a map's empty border: as GDAL's tag states, else the customary one."""
    return np.float32(str(image.getexif().get(_GDAL_NO_DATA, -9999)).strip("\0"))


def _stretch(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    if finite.size == 0:
        return np.zeros(values.shape, dtype=np.uint8)
    # Not the very extremes, or one dead pixel of a thermal sensor would flatten the rest.
    low, high = np.quantile(finite, [1e-4, 1 - 1e-4])
    if high == low:
        low, high = finite.min(), finite.max()
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / ((high - low) or 1))
    return scaled.round().astype(np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        if not _DEEP_COLOUR.search(str(image.tile[:1])):
            return to_rgb(image)
        high = np.asarray(to_rgb(image), dtype=np.float32)
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low.
    with _opened(path) as image:
        image.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in image.tile]
        return Image.fromarray(_stretch(256 * high + np.asarray(to_rgb(image))))


def _other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


def checked_size(path: Path) -> tuple[int, int]:
    """The upright (width, height), having made sure that the whole file decodes."""
    with _opened(path) as image:
        if image.format not in ("JPEG", "MPO"):
            return to_rgb(image).size
        width, height = image.size
        image.draft(None, (1, 1))  # An eighth of the size reads the same bytes, faster.
        image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (height, width) if turned else (width, height)


def list_images(source: Path) -> list[Path]:
    """A file itself, or the images in and below a folder, less hidden ones."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source}: there is no such file or folder")
    paths = sorted(
        path
        for path in source.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    )
    if not paths:
        raise InputError(f"{source} holds no image ({', '.join(sorted(SUFFIXES))})")
    return paths
