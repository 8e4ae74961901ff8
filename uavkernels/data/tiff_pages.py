"""Lists a TIFF's pages from its directories, with the tags that rasterio does not show."""

import functools
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL.ExifTags import Base as Tag

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The last two are BigTIFF's.

_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I", 16: "Q", 17: "q", 18: "Q"}
_GEO_TAGS = (33550, 34264)  # GeoTIFF's pixel scale, and its matrix.
_MOST_TAGS = 4096  # As in libtiff.
_REDUCED, _MASK = 1, 4  # Bits of NewSubfileType.
_OLD_REDUCED = 2  # A value of SubfileType.


class _Entry(NamedTuple):
    """Says where a tag's values lie in the file, how many there are, and of what NumPy type."""

    place: int
    length: int
    kind: str


class Page(NamedTuple):
    """Describes one picture of a TIFF.

    Attributes:
        directory: Its place among all directories, also those of overviews and masks.
        offset: Where its directory starts in the file.
        size: Its width and height as stored.
        orientation: Its Orientation tag, from 1 to 8 as in EXIF.
        photometric: Its PhotometricInterpretation tag, which says what the numbers mean.
        is_premultiplied: Whether its colours are multiplied by its alpha band.
        is_whole: Whether it lists as many strips or tiles as its size needs.
        block: The width and height of its tiles or strips.
        block_lists: The entries of their offsets and of their lengths, unless one is missing.
        is_on_map: Whether it has GeoTIFF's tags for a transform.
        mask_offset: Where the directory of its transparency mask starts, if it has one.
        overviews: The smaller copies of it that follow it.
    """

    directory: int
    offset: int
    size: tuple[int, int]
    orientation: int
    photometric: int
    is_premultiplied: bool
    is_whole: bool
    block: tuple[int, int]
    block_lists: tuple[_Entry, _Entry] | None
    is_on_map: bool
    mask_offset: int | None = None
    overviews: tuple["Page", ...] = ()


class Contents(NamedTuple):
    """Holds a TIFF's pages, and whether the file breaks off where more might follow."""

    pages: tuple[Page, ...]
    is_cut: bool


def list_pages(path: Path) -> Contents:
    """List a TIFF's pages, which its overviews, thumbnails and masks are not.

    Raises:
        ValueError: It has no page.
    """
    status = os.stat(path)
    return _list_pages(path, (status.st_ino, status.st_size, status.st_ctime_ns))


# Reading a long stack page by page would otherwise walk all its directories for every page.
@functools.lru_cache(maxsize=8)
def _list_pages(path: Path, version: tuple[int, ...]) -> Contents:
    pages: list[Page] = []
    reduced, is_cut = None, False
    try:
        with open(path, "rb") as file:
            for directory, (offset, tags, entries) in enumerate(_read_directories(file)):
                page = _describe(directory, offset, tags, entries)
                kind = tags.get(Tag.NewSubfileType, 0)
                if kind & _MASK:
                    if pages:
                        pages[-1] = _with_mask(pages[-1], page)
                elif not kind & _REDUCED and tags.get(Tag.SubfileType) != _OLD_REDUCED:
                    pages.append(page)
                elif pages:
                    pages[-1] = pages[-1]._replace(overviews=(*pages[-1].overviews, page))
                elif directory == 0 and Tag.SubIFDs not in entries:
                    reduced = page
    except (struct.error, KeyError, EOFError):
        is_cut = True
    if pages:
        return Contents(tuple(pages), is_cut)
    if is_cut:
        raise ValueError("this TIFF is cut off or damaged")
    if reduced is None:
        raise ValueError("this TIFF has no page but a preview, as a camera's raw file does")
    return Contents((reduced,), False)  # An overview that was saved as a file of its own.


def _with_mask(page: Page, mask: Page) -> Page:
    """Give a mask to the page or to the overview that has its size."""
    if page.size == mask.size:
        return page._replace(mask_offset=mask.offset)
    return page._replace(overviews=tuple(_with_mask(own, mask) for own in page.overviews))


def _describe(
    directory: int, offset: int, tags: dict[int, int], entries: dict[int, _Entry]
) -> Page:
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    block_width = tags.get(Tag.TileWidth) or width or 1
    block_height = tags.get(Tag.TileLength) or tags.get(Tag.RowsPerStrip) or height or 1
    blocks = math.ceil(width / block_width) * math.ceil(height / block_height)
    offsets = entries.get(Tag.TileOffsets, entries.get(Tag.StripOffsets))
    lengths = entries.get(Tag.TileByteCounts, entries.get(Tag.StripByteCounts))
    return Page(
        directory,
        offset,
        size=(width, height),
        orientation=tags.get(Tag.Orientation, 1),
        photometric=tags.get(Tag.PhotometricInterpretation, 1),
        is_premultiplied=tags.get(Tag.ExtraSamples) == 1,
        is_whole=(offsets.length if offsets else 1) >= blocks,
        block=(block_width, block_height),
        block_lists=(offsets, lengths) if offsets and lengths else None,
        is_on_map=any(tag in entries for tag in _GEO_TAGS),
    )


def stored_blocks(path: Path, page: Page) -> np.ndarray:
    """Find the tiles or strips that a sparse file has not left out, without reading any.

    Returns:
        Booleans (rows, columns).

    Raises:
        ValueError: The file ends before one of them does.
    """
    columns, rows = (math.ceil(a / b) for a, b in zip(page.size, page.block, strict=True))
    if page.block_lists is None:
        return np.ones((rows, columns), bool)
    with open(path, "rb") as file:
        offsets, lengths = (_read_list(file, entry) for entry in page.block_lists)
        size = os.fstat(file.fileno()).st_size
    if len(offsets) != len(lengths) or len(offsets) < rows * columns:
        raise ValueError("this TIFF is damaged: its pixels do not fill its stated size")
    if (end := int((offsets + lengths).max())) > size:
        raise ValueError(f"it is cut off after {size:,} of its {end:,} bytes")
    planes = len(lengths) // (rows * columns)  # Bands that lie apart have blocks of their own.
    return lengths[: planes * rows * columns].reshape(planes, rows, columns).max(0) > 0


def _read_list(file: BinaryIO, entry: _Entry) -> np.ndarray:
    size = entry.length * np.dtype(entry.kind).itemsize
    if entry.place + size > os.fstat(file.fileno()).st_size:
        raise ValueError("this TIFF is cut off or damaged")
    file.seek(entry.place)
    return np.frombuffer(file.read(size), entry.kind).astype(np.uint64)


def header_for(file: BinaryIO, offset: int) -> bytes:
    """Return a TIFF's header, changed so that the directory at `offset` is its first."""
    header = file.read(16)
    _, link, _, _ = _layouts(header)
    return header[: link.size] + link.pack(offset)


def _layouts(header: bytes) -> tuple[str, struct.Struct, struct.Struct, struct.Struct]:
    """Return the byte order, and the layouts of a link, a count of tags and a tag."""
    order = "<" if header.startswith(b"II") else ">"
    layouts = ("Q", "Q", "HHQ8s") if b"+" in header[2:4] else ("I", "H", "HHI4s")
    link, count, entry = (struct.Struct(order + layout) for layout in layouts)
    return order, link, count, entry


def _read_directories(file: BinaryIO) -> Iterator[tuple[int, dict[int, int], dict[int, _Entry]]]:
    """Yield each directory's offset, its single integers, and the entries of all its tags."""
    header, length = file.read(16), os.fstat(file.fileno()).st_size
    order, link, count, entry = _layouts(header)
    (offset,) = link.unpack_from(header, link.size)
    seen = set()
    while offset != 0 and offset not in seen:
        seen.add(offset)
        file.seek(min(offset, length))
        (tag_count,) = count.unpack(file.read(count.size))
        if tag_count > _MOST_TAGS:
            raise EOFError
        tags, entries = {}, {}
        for _ in range(tag_count):
            tag, kind, values, content = entry.unpack(file.read(entry.size))
            layout = order + _INTEGER_FORMATS.get(kind, "B")
            is_inline = values * struct.calcsize(layout) <= link.size
            place = file.tell() - link.size if is_inline else link.unpack(content)[0]
            entries[tag] = _Entry(place, values, layout)
            if values == 1 and kind in _INTEGER_FORMATS:
                tags[tag] = struct.unpack_from(layout, content.ljust(8))[0]
        yield offset, tags, entries
        (offset,) = link.unpack(file.read(link.size))
