"""The frames that a file, folder, pattern or picture in memory stands for."""

import glob
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from uavkernels.data import images, own_files, video
from uavkernels.data.addresses import is_address, without_login, without_secrets
from uavkernels.data.ahead import read_ahead
from uavkernels.data.arrays import Tensor, to_image
from uavkernels.data.camera_tags import read_camera
from uavkernels.data.frames import Frame, ImageFrame, UnreadFrame
from uavkernels.errors import DataWarning, InputError
from uavkernels.files import walk_files

SUFFIXES = images.SUFFIXES | video.SUFFIXES
_MOST_NAMED = 3  # Files of each suffix, of those that were passed over.
# A TIFF of more pixels is read by window. One that is no map is a photo or a scan, whose picture
# should show its detail, so it is read whole for longer.
MOST_WHOLE_MAP, MOST_WHOLE_TIFF = 2**24, 2**28

Source: TypeAlias = (
    "str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | Frame | Iterable[Source]"
)


class Sources(NamedTuple):
    """Lists the files to predict for, and the folder that all of them lie in or below."""

    paths: list[Path]
    root: Path


def list_sources(source: Path) -> Sources:
    """List the images and videos of a file, folder or pattern, and warn of other files there.

    A folder is searched at any depth. A name that exists is never taken for a pattern. What an
    earlier prediction left among the files is no input.
    """
    if source.is_file():
        return Sources([source], source.parent)
    if is_address(str(source)):
        raise InputError(
            f"{without_secrets(str(source))} is an address, which only track reads, by itself"
        )
    root = list(itertools.takewhile(_is_literal, [*reversed(source.parents), source]))[-1]
    if source.is_dir():
        files = list(_walk(source))
    elif root == source:
        raise InputError(f"{without_login(str(source))}: there is no such file or folder")
    else:
        files = list(dict.fromkeys(_matches(source.relative_to(root), root)))
    inputs = [file for file in files if not own_files.is_our_picture(file)]
    if files and not inputs:
        raise InputError(f"{source} holds only the pictures of an earlier prediction")
    _warn_of_lookalikes(files)
    others = [file for file in inputs if file.suffix.lower() not in SUFFIXES]
    _warn_of_others([file for file in others if not own_files.is_our_record(file)], root)
    paths = [file for file in inputs if file.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(
            f"{without_login(str(source))} gives no image or video ({', '.join(sorted(SUFFIXES))})"
        )
    return Sources(paths, root)


def _is_literal(path: Path) -> bool:
    return path.exists() or glob.escape(path.name) == path.name


def _walk(folder: Path) -> Iterator[Path]:
    return walk_files(folder, skips=own_files.is_our_folder)


def _matches(pattern: Path, root: Path) -> Iterator[Path]:
    for match in map(Path, sorted(glob.glob(str(pattern), root_dir=root, recursive=True))):
        below_root = [match, *match.parents[:-1]]
        if any(own_files.is_our_folder(root / folder) for folder in below_root):
            continue
        if (root / match).is_dir():
            yield from _walk(root / match)
        else:
            yield root / match


def _warn_of_lookalikes(files: list[Path]) -> None:
    """Name the files that are taken for our pictures, though no prediction shows around them."""
    named = list(filter(own_files.has_our_ending, files))
    ours = set(filter(own_files.lies_in_a_prediction, {file.parent for file in named}))
    if doubtful := [file for file in named if file.parent not in ours]:
        more = f" and {len(doubtful) - 1} more" if len(doubtful) > 1 else ""
        warnings.warn(
            f"passed over {doubtful[0]}{more}, named like the pictures that predict draws; "
            "to predict for such a file, rename it or give its own path",
            DataWarning,
            stacklevel=2,
        )


def _warn_of_others(files: list[Path], root: Path) -> None:
    by_suffix: dict[str, list[str]] = {}
    for file in files:
        by_suffix.setdefault(file.suffix.lower(), []).append(str(file.relative_to(root)))
    groups = []
    for suffix, names in by_suffix.items():
        named, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
        groups.append(f"{named} and {more} more {suffix or 'such'} files" if more > 0 else named)
    if files:
        count = "1 file" if len(files) == 1 else f"{len(files)} files"
        warnings.warn(
            f"passed over {count} in {root}, of no image or video format that can be read: "
            + "; ".join(groups),
            DataWarning,
            stacklevel=2,
        )


def is_video(path: Path) -> bool:
    """Return whether a file is read as a video, which its name decides."""
    return path.suffix.lower() in video.SUFFIXES


def read_file(path: Path, bands: Sequence[int] | None = None) -> Iterator[Frame]:
    """Yield a video's frames or an image's pages, and raise InputError where it is damaged.

    Of a TIFF, `bands` are those for grey, or for red, green and blue, counted from 1.
    """
    if is_video(path):
        for image, seconds, number in read_ahead(video.read_frames(path)):
            yield ImageFrame(image, path=path, number=number, seconds=seconds)
    else:
        yield from (frame.read() for frame in list_frames(path, bands))


def list_frames(path: Path, bands: Sequence[int] | None = None) -> Iterator[UnreadFrame]:
    """Yield the frames of `read_file`, with no more work done on them than must be done in turn."""
    if is_video(path):
        for frame in video.decode_frames(path):
            yield UnreadFrame(frame.converted, partial(math.prod, frame.placement.size), path)
        return
    pages = images.count_pages(path)
    if (frames := images.count_animation_frames(path)) > 1:
        message = f"{path} is an animation, and only the first of its {frames} frames is read"
        warnings.warn(message, DataWarning, stacklevel=2)
    for page in range(pages):
        read = partial(_read_page, path, page, pages, bands)
        yield UnreadFrame(read, partial(images.count_pixels, path, page), path)


def _read_page(path: Path, page: int, pages: int, bands: Sequence[int] | None) -> Frame:
    if _is_raster(path, page, 0):
        from uavkernels.data.rasters import open_raster

        raster = open_raster(path, bands, page)
        return raster if math.prod(raster.size) > MOST_WHOLE_MAP else raster.in_memory()
    return ImageFrame(
        images.read_image(path, page, bands),
        path=path,
        number=page,
        is_whole_file=pages == 1,
        georeference=images.read_georeference(path, page) or read_camera(path),
    )


def is_large_raster(path: Path, page: int = 0) -> bool:
    """Return whether a page of an image file is read by window, and not whole."""
    return _is_raster(path, page, MOST_WHOLE_MAP)


def _is_raster(path: Path, page: int, map_pixels: int) -> bool:
    """Return whether a page suits `open_raster`, as a map of over so many pixels or a huge TIFF."""
    with images.naming(path):
        if not images.is_tiff(path):
            return False
        found = images.find_page(path, page)
        if math.prod(found.size) <= (map_pixels if found.is_on_map else MOST_WHOLE_TIFF):
            return False
        from uavkernels.data.rasters import is_read_by_window

        return is_read_by_window(path, found)


def read_frames(source: Source, bands: Sequence[int] | None = None) -> Iterator[Frame]:
    """Yield a source's frames, and raise InputError at the first that cannot be read.

    Args:
        source: Whatever `Detector.predict` takes.
        bands: As for `read_file`.
    """
    for frame in walk_source(source, partial(read_file, bands=bands)):
        yield frame.read() if isinstance(frame, UnreadFrame) else frame


def walk_source(
    source: Source,
    frames_of: Callable[[Path], Iterable[Frame | UnreadFrame]],
    numbers: Iterator[int] | None = None,
) -> Iterator[Frame | UnreadFrame]:
    """Yield a source's frames. Those of arrays that cannot change meanwhile are left unread.

    Args:
        source: Whatever `Detector.predict` takes.
        frames_of: Gives a file's frames, as `read_file` or `list_frames` does.
        numbers: Counts the pictures in memory of the batch or iterator that the source is in.
    """
    own_numbers = numbers or itertools.count()
    # A camera may fill the same picture again, as soon as it is asked for its next frame.
    may_change = numbers is not None
    if isinstance(source, Frame):
        yield source
    elif isinstance(source, (str, os.PathLike)):
        for path in list_sources(Path(source)).paths:
            yield from frames_of(path)
    elif isinstance(source, Image.Image):
        image = images.to_rgb(source)
        yield ImageFrame(image.copy() if may_change else image, number=next(own_numbers))
    elif isinstance(source, (np.ndarray, Tensor)) and not _is_batch(source):
        read = partial(_read_array, source, next(own_numbers))
        if isinstance(source, np.ndarray) and not may_change:
            yield UnreadFrame(read, partial(math.prod, source.shape[:2]))
        else:
            yield read()
    elif isinstance(source, (list, tuple)):  # Separate sources, not the frames of one.
        for item in source:
            yield from walk_source(item, frames_of, numbers)
    elif isinstance(source, Iterable) and not isinstance(source, (bytes, Mapping)):
        for item in source:
            yield from walk_source(item, frames_of, own_numbers)
    else:
        raise TypeError(
            "source must be a path, image, array or tensor, or a list or iterator of those, "
            f"not {type(source).__name__}"
        )


def _read_array(pixels: np.ndarray | Tensor, number: int) -> Frame:
    return ImageFrame(to_image(pixels), number=number)


def _is_batch(pixels: np.ndarray | Tensor) -> bool:
    return pixels.ndim == 4


def is_single_image(source: Source) -> bool:
    """Return whether a source is one picture by its kind, unlike a folder, video, batch or list."""
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        return path.is_file() and not is_video(path) and images.count_pages(path) == 1
    if isinstance(source, (np.ndarray, Tensor)):
        return not _is_batch(source)
    return isinstance(source, (Image.Image, Frame))
