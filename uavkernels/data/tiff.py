"""Decodes with rasterio what Pillow misreads: every TIFF, and PNGs of 16-bit colour.

Importing rasterio is slow, so this module is imported only when such a file is met.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, Compression
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, MemoryFile

from uavkernels.data.georeference import RasterGeoreference
from uavkernels.data.stretch import stretch
from uavkernels.data.tiff_pages import Page, header_for

# Values of the PhotometricInterpretation tag.
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_VALUES_AT_ONCE = 2**23
_SETTINGS = {
    "GDAL_CACHEMAX": 2**26,  # In bytes. By default it may take a twentieth of the memory.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_ENABLE_TIFF_SPLIT": "NO",  # So that the stated blocks are those that decode alone.
    "GDAL_NUM_THREADS": "1",  # A forked worker would wait forever for its parent's threads.
    "GTIFF_IGNORE_READ_ERRORS": "NO",
}

# GDAL registers its drivers on first use, which two threads must not do at once.
with rasterio.Env():
    pass


class _Raster(DatasetReader):
    """Reads pixels alone, so rasterio does not warn of a photo that has no place on a map."""

    def read_transform(self) -> list[float]:
        return [0, 1, 0, 0, 0, 1]

    def read_crs(self) -> None:
        return None


@contextmanager
def _name_for_gdal(path: Path) -> Iterator[str]:
    """Give GDAL the open file, so that it finds no side files and takes no name for an address.

    It also serves for names that are not UTF-8, which rasterio refuses.
    """
    with path.open("rb") as file, rasterio.Env(**_SETTINGS):
        try:
            yield f"/dev/fd/{file.fileno()}"
        except (RasterioError, CPLE_BaseError) as error:
            # GDAL's message starts with its name for the file, which means nothing to the user.
            cause = re.split(r": ?", str(error.__cause__ or error))[-1]
            raise ValueError(f"it is cut off, damaged or of an unknown kind ({cause})") from None


@contextmanager
def _open_directory(
    name: str, offset: int, raw: bool = True, reader: type[DatasetReader] = _Raster
) -> Iterator[DatasetReader]:
    """Open one directory of a TIFF, through a view of the file in which it is the first.

    GDAL's own way to a directory walks all the others, which makes a long stack quadratic.
    """
    with open(name, "rb") as file:
        header, length = header_for(file, offset), os.fstat(file.fileno()).st_size
    regions = [
        f"<ConstantRegion><DestinationOffset>{place}</DestinationOffset>"
        f"<RegionLength>1</RegionLength><Value>{byte}</Value></ConstantRegion>"
        for place, byte in enumerate(header)
    ]
    regions.append(
        f"<SubfileRegion><Filename>{name}</Filename><SourceOffset>{len(header)}</SourceOffset>"
        f"<DestinationOffset>{len(header)}</DestinationOffset>"
        f"<RegionLength>{length - len(header)}</RegionLength></SubfileRegion>"
    )
    view = f"<VSISparseFile><Length>{length}</Length>{''.join(regions)}</VSISparseFile>"
    with MemoryFile(view.encode(), ext=".xml") as memory:
        prefix = "GTIFF_RAW:" if raw else ""
        with reader(f"{prefix}/vsisparse/{memory.name}", driver="GTiff") as raster:
            yield raster


@contextmanager
def open_page(path: Path, page: Page) -> Iterator[tuple[DatasetReader, DatasetReader | None]]:
    """Open a page or an overview, and its mask if it has one.

    Raises:
        ValueError: Its pixels cannot be decoded, or are no picture.
    """
    with _name_for_gdal(path) as name, ExitStack() as opened:
        raster = opened.enter_context(_open_directory(name, page.offset, not _gdal_converts(page)))
        _check_page(raster, page)
        if page.mask_offset is None:
            yield raster, None
        else:
            yield raster, opened.enter_context(_open_directory(name, page.mask_offset))


def read_georeference(path: Path, page: Page) -> RasterGeoreference | None:
    """Read where a page that has GeoTIFF's tags lies on the map."""
    with (
        _name_for_gdal(path) as name,
        _open_directory(name, page.offset, reader=DatasetReader) as raster,
    ):
        return RasterGeoreference.of(raster)


def read_deep_png(path: Path) -> Image.Image:
    """Read a PNG of 16-bit colour, or 16-bit grey with alpha, as an RGB image as it is stored."""
    with _name_for_gdal(path) as name, _Raster(name, driver="PNG") as raster:
        pixels, colours = np.moveaxis(raster.read(), 0, -1), len(colour_bands(raster))
        visible = pixels[..., -1] != 0 if raster.count > colours else None
        return stretch(pixels[..., :colours], no_data=raster.nodata, visible=visible)


def read_page(path: Path, page: Page, chosen: Sequence[int] | None = None) -> Image.Image:
    """Read one page of a TIFF as an RGB image as it is stored, without turning it upright.

    Raises:
        ValueError: Its pixels cannot be decoded, are no picture, or lack a `chosen` band.
    """
    with open_page(path, page) as (raster, mask):
        if is_deep(raster, page):
            return _read_deep(raster, mask, page, colour_bands(raster, chosen))
        bands, convert = conversion(raster, page, chosen)
        picture = Image.new("RGB", page.size, None)
        for top, pixels in _read_parts(raster, bands):
            picture.paste(convert(pixels), (0, top))
        return picture


def is_deep(raster: DatasetReader, page: Page) -> bool:
    """Return whether a page's numbers need a stretch."""
    return raster.dtypes[0] != "uint8" and page.photometric not in (_PALETTE, _CMYK)


def is_inverted(page: Page) -> bool:
    """Return whether a page's lowest value is white."""
    return page.photometric == _MIN_IS_WHITE


def _gdal_converts(page: Page) -> bool:
    """Return whether to leave the conversion to RGB to GDAL.

    Only it can read subsampled YCbCr, but it mirrors each strip of a page that is to be turned.
    """
    return page.photometric == _YCBCR and page.orientation == 1


def _check_page(raster: DatasetReader, page: Page) -> None:
    kind = raster.dtypes[0]
    # GDAL would fill in the missing blocks with zeros.
    if not page.is_whole or (raster.width, raster.height) != page.size:
        raise ValueError("this TIFF is damaged: its pixels do not fill its stated size")
    if page.photometric == _CMYK:
        is_known = kind in ("uint8", "uint16") and raster.count >= 4
    elif page.photometric in (_YCBCR, _LAB):
        is_known = kind == "uint8" and (raster.count >= 3 or page.photometric == _YCBCR)
    elif page.photometric == _PALETTE:
        is_known = kind in ("uint8", "uint16")
    else:
        is_known = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
    if not is_known or kind.startswith("complex"):
        raise ValueError(
            f"a TIFF of {raster.count} {kind} bands with photometric interpretation "
            f"{page.photometric} cannot be read as a picture"
        )


def colour_bands(raster: DatasetReader, chosen: Sequence[int] | None = None) -> list[int]:
    """Return the chosen bands, else those tagged as colours, else the first three or the first."""
    if chosen is not None:
        if max(chosen) > raster.count:
            raise ValueError(f"it has no band {max(chosen)}, as its last is band {raster.count}")
        return list(chosen)
    tags = raster.colorinterp
    if all(colour in tags for colour in _COLOURS):
        return [tags.index(colour) + 1 for colour in _COLOURS]
    bands = [band for band, tag in enumerate(tags, 1) if tag != ColorInterp.alpha] or [1]
    return bands[:3] if len(bands) >= 3 else bands[:1]


def alpha_band(raster: DatasetReader) -> int | None:
    """Return the number of the alpha band, counted from 1, if there is one."""
    tags = raster.colorinterp
    return tags.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in tags else None


def _read_parts(raster: DatasetReader, bands: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the top row and the pixels (rows, W, bands) of each part, from top to bottom."""
    block = raster.block_shapes[0][0]
    rows = block * max(1, _VALUES_AT_ONCE // (block * raster.width * raster.count))
    for top in range(0, raster.height, rows):
        window = (top, min(top + rows, raster.height)), (0, raster.width)
        # GDAL keeps a copy of all that it has decoded until the file is closed.
        with _Raster(raster.name, driver="GTiff") as part:
            pixels = part.read(bands, window=window)
        yield top, np.moveaxis(pixels, 0, -1)


def _read_deep(
    raster: DatasetReader, mask: DatasetReader | None, page: Page, bands: list[int]
) -> Image.Image:
    alpha = alpha_band(raster)
    values = np.empty((*raster.shape, len(bands)), raster.dtypes[0])
    is_masked = alpha is not None or mask is not None
    visible = np.ones(raster.shape, bool) if is_masked else None
    for top, pixels in _read_parts(raster, bands if alpha is None else [*bands, alpha]):
        values[top : top + len(pixels)] = pixels[..., : len(bands)]
        if visible is not None and alpha is not None:
            visible[top : top + len(pixels)] = pixels[..., -1] > 0
    if visible is not None and mask is not None:
        for top, pixels in _read_parts(mask, [1]):
            visible[top : top + len(pixels)] &= pixels[..., 0] > 0
    return stretch(values, no_data=raster.nodata, visible=visible, inverted=is_inverted(page))


def conversion(
    raster: DatasetReader, page: Page, chosen: Sequence[int] | None
) -> tuple[list[int], Callable[[np.ndarray], Image.Image]]:
    """Choose the bands of a page that needs no stretch, and what makes a picture of them."""
    bands, alpha = colour_bands(raster, chosen), alpha_band(raster)
    if chosen is not None and page.photometric in (_CMYK, _LAB):
        raise ValueError("bands cannot be chosen from CMYK or Lab colours")
    if page.photometric == _PALETTE:
        colours = np.array(list(raster.colormap(1).values()), np.uint8)[:, :3]
        return [1], partial(_from_palette, colours=colours)
    if page.photometric == _LAB:
        return [1, 2, 3], _from_lab

    bits = int(raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 0))
    top = 2**bits - 1 if bits else np.iinfo(raster.dtypes[0]).max
    levels = None  # The usual case, in which the numbers are the levels, needs no table.
    if top != 255 or is_inverted(page):
        levels = np.linspace(0, 255, top + 1).round().astype(np.uint8)
        if is_inverted(page):
            levels = 255 - levels

    mode = "L" if len(bands) == 1 else "RGB"
    if page.photometric == _CMYK:
        bands, mode = [1, 2, 3, 4], "CMYK"
    elif mode == "RGB" and alpha is not None and page.is_premultiplied:
        bands, mode = [*bands, alpha], "RGBa"
    elif mode == "RGB" and page.photometric == _YCBCR and not _gdal_converts(page):
        # JPEG's own decoder gives RGB.
        mode = "RGB" if raster.compression == Compression.jpeg else "YCbCr"
    if mode == "RGB" and levels is None:
        return bands, from_rgb
    return bands, partial(_from_bands, mode=mode, levels=levels)


def from_rgb(pixels: np.ndarray) -> Image.Image:
    """Return the picture of bands (H, W, 3) whose numbers are the levels of red, green and blue."""
    return _from_bands(pixels, "RGB", None)


def _from_bands(pixels: np.ndarray, mode: str, levels: np.ndarray | None) -> Image.Image:
    bands = np.moveaxis(pixels, -1, 0)
    if levels is not None:
        bands = levels.take(bands, mode="clip")  # A no-data value may lie beyond the top.
    picture = Image.merge(mode, [Image.fromarray(band) for band in bands])
    return picture.convert("RGBA") if mode == "RGBa" else picture


def _from_palette(pixels: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.fromarray(colours[pixels[..., 0]])


def _from_lab(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes("LAB", (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
