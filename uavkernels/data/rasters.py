"""A TIFF of any size as a frame, whose pixels stay in the file until a window is read.

This imports rasterio, which is slow, so it is imported only when such a file is met.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from rasterio.io import DatasetReader

from uavkernels.data import images, tiff
from uavkernels.data.frames import Colour, Frame, Window, resample
from uavkernels.data.stretch import Stretch, fit_stretch, in_every_band
from uavkernels.data.tiff_pages import Page, stored_blocks

LONGEST_SIDE = 500_000
MOST_BLOCK_PIXELS = 2**26  # A block is decoded whole.
_BLACK = (0, 0, 0)
# A window is read in pieces of so many of the file's pixels. If the file has tiles, a piece is
# at most so wide, so that GDAL's cache still has the tiles that it shares with the next.
_PIECE_PIXELS, _WIDEST_PIECE = 2**21, 2**13
# A stretch is fitted to so many pixels. Each is one of so many, in patches of about this side.
_SAMPLE_PIXELS, _SAMPLE_STEP, _PATCH_SIDE = 2**22, 7, 256


class _Bands(NamedTuple):
    """Holds the numbers of the bands that make the picture, and that of the alpha band."""

    colours: list[int]
    alpha: int | None

    def read(self, raster: DatasetReader, window: Window) -> np.ndarray:
        """Return a window's values (H, W, bands)."""
        return np.moveaxis(raster.read(self.colours, window=_ranges(window)), 0, -1)

    def hidden(
        self, raster: DatasetReader, mask: DatasetReader | None, window: Window
    ) -> np.ndarray | None:
        """Return which of a window's pixels (H, W) the alpha band or the mask hides, if any."""
        hidden = False
        for source, band in ((raster, self.alpha), (mask, 1)):
            if source is not None and band is not None:
                hidden = hidden | (source.read(band, window=_ranges(window)) == 0)
        return np.asarray(hidden) if np.any(hidden) else None


def _ranges(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    left, top, right, bottom = window
    return (top, bottom), (left, right)


@dataclass(frozen=True, eq=False, kw_only=True)
class RasterFrame(Frame):
    """Reads windows of a TIFF. It keeps no file open, so threads and processes may share it.

    Pixels that an alpha band or a mask hides are black.

    Attributes:
        band_count: How many bands the file has.
        dtype: The name of their NumPy type.
    """

    band_count: int
    dtype: str
    _size: tuple[int, int]
    _page: Page
    _bands: _Bands
    _convert: Callable[[np.ndarray], Image.Image]
    _stored: np.ndarray  # Which of the page's blocks the file holds.

    @property
    def size(self) -> tuple[int, int]:
        return self._size

    def resized(self, size: tuple[int, int]) -> Frame:
        assert self.block is not None
        width, height = (
            math.ceil(side * new / old)
            for side, new, old in zip(self.block, size, self.size, strict=True)
        )
        georeference = self._georeference_at(size)
        return replace(self, _size=size, block=(width, height), georeference=georeference)

    def is_stored(self, window: Window) -> bool:
        in_blocks = np.divide(self._page.size, self.size) / self._page.block
        left, top = np.floor(window[:2] * in_blocks).astype(int)
        right, bottom = np.ceil(window[2:] * in_blocks).astype(int)
        return bool(self._stored[top:bottom, left:right].any())

    def read(self, window: Window | None = None) -> Image.Image:
        return Image.fromarray(self.pixels(window or (0, 0, *self.size)))

    def pixels(self, window: Window) -> np.ndarray:
        assert self.path is not None
        left, top, right, bottom = window
        with images.naming(self.path):
            images.check_limit((right - left, bottom - top))
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        self.read_into(pixels, window)
        return pixels

    def read_into(self, pixels: np.ndarray, window: Window) -> None:
        assert self.path is not None
        page, (left, top) = self._nearest_page(), window[:2]
        with images.naming(self.path), tiff.open_page(self.path, page) as (raster, mask):

            def read_stored(stored: Window) -> Image.Image:
                part = self._convert(self._bands.read(raster, stored)).convert("RGB")
                if (hidden := self._bands.hidden(raster, mask, stored)) is not None:
                    part.paste(_BLACK, mask=Image.fromarray(hidden))
                return part

            for piece in self._pieces(window, page):
                x0, y0, x1, y1 = piece
                own = pixels[y0 - top : y1 - top, x0 - left : x1 - left]
                if not self.is_stored(piece):
                    own[...] = np.tile(np.array(self.fill_colours[0], np.uint8), (x1 - x0, 1))
                elif self._convert is tiff.from_rgb and page.size == self.size:
                    # The usual case is decoded in place, as copies would double its time.
                    out = np.moveaxis(own, -1, 0)
                    raster.read(self._bands.colours, out=out, window=_ranges(piece))
                    if (hidden := self._bands.hidden(raster, mask, piece)) is not None:
                        own[hidden] = 0
                else:
                    own[...] = np.asarray(resample(read_stored, page.size, self.size, piece))

    def _nearest_page(self) -> Page:
        """Return the smallest overview that has this frame's detail, or else the page itself."""
        (width, height), page = self._page.size, self._page
        for overview in self._page.overviews:
            columns, rows = overview.size
            has_detail = columns >= self.size[0] and rows >= self.size[1]
            # A thumbnail is marked as an overview is, but may have other bands or borders.
            is_alike = overview.photometric == page.photometric
            has_shape = abs(columns * height - rows * width) <= width + height
            if has_detail and is_alike and has_shape and columns < page.size[0]:
                page = overview
        return page

    def _pieces(self, window: Window, page: Page) -> Iterator[Window]:
        left, top, right, bottom = window
        x_factor, y_factor = np.divide(page.size, self.size)
        width = right - left
        if page.block[0] < page.size[0]:
            width = min(width, math.ceil(_WIDEST_PIECE / x_factor))
        height = math.ceil(_PIECE_PIXELS / (width * max(x_factor, 1) * max(y_factor, 1)))
        for x in range(left, right, width):
            for y in range(top, bottom, height):
                yield x, y, min(x + width, right), min(y + height, bottom)


def is_read_by_window(path: Path, page: Page) -> bool:
    """Return whether a page that is large enough for it can be, or must be, read by window."""
    return math.prod(page.size) > images.MOST_PIXELS or _why_not_by_window(path, page) is None


def _why_not_by_window(path: Path, page: Page) -> str | None:
    """Return what keeps a page from being read a window at a time, or None if nothing does."""
    if page.orientation != 1:
        return "its orientation tag turns it"
    with tiff.open_page(path, page) as (raster, _):
        height, width = raster.block_shapes[0]
    if width * height > MOST_BLOCK_PIXELS:
        return f"it is compressed in blocks of {width}x{height} pixels"
    return None


def open_raster(path: Path, bands: Sequence[int] | None = None, page: int = 0) -> RasterFrame:
    """Open a TIFF to read windows of it.

    Args:
        path: A TIFF or BigTIFF, with or without a georeference.
        bands: Which of its bands are grey, or red, green and blue, counted from 1.
        page: Which of its pages to read, from 0.

    Returns:
        The frame. If the file is deep, all its windows share one stretch.

    Raises:
        InputError: The file is damaged, is over the limit, or cannot be read by window.
    """
    with images.naming(path):
        if not images.is_tiff(path):
            raise ValueError("it is no TIFF")
        found = images.find_page(path, page)
        if max(found.size) > LONGEST_SIDE:
            width, height = found.size
            raise ValueError(f"{width}x{height} is over the limit of {LONGEST_SIDE:,} a side")
        stored = stored_blocks(path, found)
        if (reason := _why_not_by_window(path, found)) is not None:
            raise ValueError(
                f"it cannot be read by window, as {reason}; save it again in tiles, such as with "
                "gdal_translate -co TILED=YES"
            )
        with tiff.open_page(path, found) as (raster, mask):
            convert: Callable[[np.ndarray], Image.Image]
            if tiff.is_deep(raster, found):
                chosen = _Bands(tiff.colour_bands(raster, bands), tiff.alpha_band(raster))
                convert = _sampled_stretch(raster, mask, found, chosen, stored)
            else:
                colours, convert = tiff.conversion(raster, found, bands)
                chosen = _Bands(colours, tiff.alpha_band(raster))
            if chosen.alpha in (bands or ()):  # Near infrared is often tagged as alpha.
                chosen = chosen._replace(alpha=None)
            return RasterFrame(
                path=path,
                number=page,
                is_whole_file=images.count_pages(path) == 1,
                georeference=images.read_georeference(path, page),
                block=raster.block_shapes[0][::-1],
                fill_colours=_fill_colours(raster, len(chosen.colours), convert),
                band_count=raster.count,
                dtype=raster.dtypes[0],
                _size=found.size,
                _page=found,
                _bands=chosen,
                _convert=convert,
                _stored=stored,
            )


def _fill_colours(
    raster: DatasetReader, bands: int, convert: Callable[[np.ndarray], Image.Image]
) -> tuple[Colour, ...]:
    """Return the colour of the no-data value, which sparse blocks have too, and then black."""
    if isinstance(convert, Stretch):
        return (_BLACK,)
    value = raster.nodata if raster.nodata in range(256) else 0
    pixel = convert(np.full((1, 1, bands), value, raster.dtypes[0])).convert("RGB")
    red, green, blue = pixel.tobytes()
    return tuple(dict.fromkeys([(red, green, blue), _BLACK]))


def _sampled_stretch(
    raster: DatasetReader, mask: DatasetReader | None, page: Page, bands: _Bands, stored: np.ndarray
) -> Stretch:
    """Fit one stretch to patches from all over a raster.

    Overviews are not used, as their averages lose the small, bright objects that set the range.
    """
    count = len(bands.colours)
    stored_pixels = min(stored.sum() * math.prod(page.block), math.prod(page.size))
    step = _SAMPLE_STEP if stored_pixels > _SAMPLE_PIXELS else 1
    samples, pixels = [np.empty((0, count), raster.dtypes[0])], 0
    for patch in _shuffled_patches(page, stored):
        values, hidden = bands.read(raster, patch), bands.hidden(raster, mask, patch)
        sample = (values.reshape(-1, count) if hidden is None else values[~hidden])[::step]
        sample = sample[~in_every_band(np.isnan(sample) | (sample == raster.nodata))]
        if len(sample) > 0 and (sample != sample[0]).any():  # A flat patch is a border.
            samples.append(sample)
            pixels += len(sample)
        if pixels >= _SAMPLE_PIXELS:
            break
    return fit_stretch(np.concatenate(samples), raster.nodata, tiff.is_inverted(page))


def _shuffled_patches(page: Page, stored: np.ndarray) -> Iterator[Window]:
    """Yield windows that together cover the stored blocks, in an order that is always the same."""
    (width, height), (block_width, block_height) = page.size, page.block
    rows = min(block_height, max(1, _PATCH_SIDE**2 // block_width))
    per_block = math.ceil(min(block_height, height) / rows)
    blocks = np.flatnonzero(stored)
    for number in np.random.default_rng(0).permutation(len(blocks) * per_block):
        block, part = divmod(int(number), per_block)
        row, column = divmod(int(blocks[block]), stored.shape[1])
        left, top = column * block_width, row * block_height + part * rows
        bottom = min(top + rows, (row + 1) * block_height, height)
        if top < bottom:
            yield left, top, min(left + block_width, width), bottom
