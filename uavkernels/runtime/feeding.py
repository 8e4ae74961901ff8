"""Decodes frames and cuts them into inputs on a pool of threads, as one is too slow for a GPU."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from uavkernels.data.ahead import map_ahead, own_cores
from uavkernels.data.frames import Frame, UnreadFrame
from uavkernels.errors import InputError
from uavkernels.runtime.card import InferenceSettings
from uavkernels.runtime.scanning import Scan
from uavkernels.runtime.sections.resolution import may_need_sections

MOST_THREADS = 12  # More would only wait for Python's lock.
# For each thread, so many items or pixels are read ahead, whichever limit comes first.
ITEMS_PER_THREAD, PIXELS_PER_THREAD = 3, 2**24

Other = TypeVar("Other")


class Prepared(NamedTuple):
    """Holds a frame that has been read, and its scan if that has been made already."""

    frame: Frame
    scan: Scan | None


class _Failure(NamedTuple):
    path: Path | None
    error: Exception


def prepare_frames(
    items: Iterable[Frame | UnreadFrame | Other], settings: InferenceSettings, on_pool: bool
) -> Iterator[Prepared | Other | Exception]:
    """Read frames, which may have other items between them.

    Args:
        items: The frames and the other items.
        settings: How the frames are scanned.
        on_pool: Whether threads work ahead, and make the scans' inputs too.

    Yields:
        Each item in its place. An error takes that of its frame, and of its file's later frames.
    """
    prepare = partial(_prepare, settings=settings, with_scan=on_pool)
    threads = min(own_cores(), MOST_THREADS)

    def share(item: object) -> float:
        pixels = _count_pixels(item) * max(1, settings.scale) ** 2
        return max(pixels / PIXELS_PER_THREAD, 1 / ITEMS_PER_THREAD) / threads

    failed: Path | None = None
    for item in map_ahead(prepare, items, share, threads) if on_pool else map(prepare, items):
        path = item.frame.path if isinstance(item, Prepared) else None
        if isinstance(item, _Failure):
            if item.path is None or item.path != failed:
                failed = item.path
                yield item.error
        elif path is None or path != failed:
            yield item
        del item  # It holds pixels.


def _count_pixels(item: object) -> int:
    if isinstance(item, UnreadFrame):
        with suppress(InputError):  # Reading it will tell of that.
            return item.count_pixels()
    return math.prod(item.size) if isinstance(item, Frame) else 0


def _prepare(
    item: Frame | UnreadFrame | Other, settings: InferenceSettings, with_scan: bool
) -> Prepared | Other | _Failure:
    if not isinstance(item, (Frame, UnreadFrame)):
        return item
    try:
        frame = item.read() if isinstance(item, UnreadFrame) else item
        if not with_scan or may_need_sections(frame, settings):
            return Prepared(frame, None)
        scan = Scan(frame, settings)
        scan.prepare()
        return Prepared(frame, scan)
    except Exception as error:  # It waits for the frames of an unfinished batch.
        return _Failure(item.path, error)
