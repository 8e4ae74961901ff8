"""Lists a TIFF's pages from its directories, with the tags that rasterio does not show."""

import functools
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL.ExifTags import Base as Tag

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The last two are BigTIFF's.

_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I", 16: "Q", 17: "q", 18: "Q"}
_LISTS = (Tag.StripOffsets, Tag.TileOffsets, Tag.SubIFDs)
_MOST_TAGS = 4096  # As in libtiff.
_REDUCED, _MASK = 1, 4  # Bits of NewSubfileType.
_OLD_REDUCED = 2  # A value of SubfileType.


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
        mask_offset: Where the directory of its transparency mask starts, if it has one.
    """

    directory: int
    offset: int
    size: tuple[int, int]
    orientation: int
    photometric: int
    is_premultiplied: bool
    is_whole: bool
    mask_offset: int | None = None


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
            for directory, (offset, tags) in enumerate(_read_directories(file)):
                page = _describe(directory, offset, tags)
                kind = tags.get(Tag.NewSubfileType, 0)
                if kind & _MASK:
                    if pages and pages[-1].size == page.size:
                        pages[-1] = pages[-1]._replace(mask_offset=offset)
                elif not kind & _REDUCED and tags.get(Tag.SubfileType) != _OLD_REDUCED:
                    pages.append(page)
                elif directory == 0 and Tag.SubIFDs not in tags:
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


def _describe(directory: int, offset: int, tags: dict[int, int]) -> Page:
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    block_width = tags.get(Tag.TileWidth) or width or 1
    block_height = tags.get(Tag.TileLength) or tags.get(Tag.RowsPerStrip) or height or 1
    blocks = math.ceil(width / block_width) * math.ceil(height / block_height)
    return Page(
        directory,
        offset,
        size=(width, height),
        orientation=tags.get(Tag.Orientation, 1),
        photometric=tags.get(Tag.PhotometricInterpretation, 1),
        is_premultiplied=tags.get(Tag.ExtraSamples) == 1,
        is_whole=tags.get(Tag.TileOffsets, tags.get(Tag.StripOffsets, 1)) >= blocks,
    )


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


def _read_directories(file: BinaryIO) -> Iterator[tuple[int, dict[int, int]]]:
    """Yield each directory's offset, with its single integers and the lengths of its `_LISTS`."""
    header, length = file.read(16), os.fstat(file.fileno()).st_size
    order, link, count, entry = _layouts(header)
    (offset,) = link.unpack_from(header, link.size)
    seen = set()
    while offset != 0 and offset not in seen:
        seen.add(offset)
        file.seek(min(offset, length))
        (entries,) = count.unpack(file.read(count.size))
        if entries > _MOST_TAGS:
            raise EOFError
        tags = {}
        for _ in range(entries):
            tag, kind, values, content = entry.unpack(file.read(entry.size))
            if tag in _LISTS:
                tags[tag] = values
            elif values == 1 and kind in _INTEGER_FORMATS:
                layout = order + _INTEGER_FORMATS[kind]
                tags[tag] = struct.unpack_from(layout, content.ljust(8))[0]
        yield offset, tags
        (offset,) = link.unpack(file.read(link.size))
