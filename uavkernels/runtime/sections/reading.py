"""Reads the pixels of a raster's sections, in the order of the file's blocks."""

import itertools
import tempfile
from collections.abc import Iterator
from io import BufferedRandom
from pathlib import Path

import numpy as np

from uavkernels.data.ahead import read_ahead
from uavkernels.data.frames import Frame, Window
from uavkernels.files import blaming

_STRIP_PIXELS = 2**22
_MOST_DECODES = 2  # Of each strip. A file that has more sections in a row is spooled.

# A section's pixels as uint8 (H, W, 3), or None for one that a sparse file leaves out.
Pixels = np.ndarray | None


def read_sections(frame: Frame, views: list[list[Window]]) -> Iterator[Pixels]:
    """Yield the pixels of each window, row by row. The windows of a row are equally high."""
    is_striped = frame.block is not None and frame.block[0] >= frame.size[0]
    if is_striped and len(views[0]) > _MOST_DECODES:
        yield from _read_through_spools(frame, views)
    else:
        for row in views:
            yield from _read_row(frame, row)


def _read_row(frame: Frame, row: list[Window]) -> Iterator[Pixels]:
    """Read each window, less what it has in common with the one before."""
    before, known = None, 0  # That window's pixels, and where they end.
    for left, top, right, bottom in row:
        if not frame.is_stored((left, top, right, bottom)):
            before = None
        elif before is None or not left < known < right:
            before = frame.pixels((left, top, right, bottom))
        else:
            pixels = np.empty((bottom - top, right - left, 3), np.uint8)
            pixels[:, : known - left] = before[:, left - known :]
            frame.read_into(pixels[:, known - left :], (known, top, right, bottom))
            before = pixels
        known = right
        yield before


def _read_through_spools(frame: Frame, views: list[list[Window]]) -> Iterator[Pixels]:
    """Decode a striped file's rows once, into temporary files, as they are too wide for memory.

    One file is filled on another thread while the other is read.
    """
    folder = Path(tempfile.gettempdir())
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:

        def filled() -> Iterator[tuple[BufferedRandom, list[Window]]]:
            for file, row in zip(itertools.cycle([first, second]), views):
                with blaming(folder):
                    _fill_spool(file, frame, row)
                yield file, row

        for file, row in read_ahead(filled()):
            for number, (left, top, right, bottom) in enumerate(row):
                if not frame.is_stored((left, top, right, bottom)):
                    yield None
                    continue
                pixels = np.empty((bottom - top, right - left, 3), np.uint8)
                file.seek(number * pixels.size)
                file.readinto(pixels.data)
                yield pixels


def _fill_spool(file: BufferedRandom, frame: Frame, row: list[Window]) -> None:
    """Write the RGB bytes of a row's windows, which have one size, one after another."""
    assert frame.block is not None
    left, top, right, bottom = row[0]
    if not frame.is_stored((0, top, frame.size[0], bottom)):
        return
    rows = frame.block[1] * max(1, _STRIP_PIXELS // (frame.size[0] * frame.block[1]))
    edges = [top, *range(top - top % rows + rows, bottom, rows), bottom]
    for start, end in itertools.pairwise(edges):
        strip = frame.pixels((0, start, frame.size[0], end))
        for number, window in enumerate(row):
            file.seek(3 * (right - left) * (number * (bottom - top) + start - top))
            file.write(strip[:, window[0] : window[2]].tobytes())
    file.flush()
