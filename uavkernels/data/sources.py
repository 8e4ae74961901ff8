"""The frames that a file, folder, pattern or image in memory stands for."""

import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from uavkernels.data import images, video
from uavkernels.errors import InputError
from uavkernels.files import walk_files

SUFFIXES = images.SUFFIXES | video.SUFFIXES

Source = str | os.PathLike[str] | Image.Image | np.ndarray


class Frame(NamedTuple):
    image: Image.Image
    path: Path | None = None
    number: int = 0
    seconds: float = 0.0


class Sources(NamedTuple):
    paths: list[Path]
    root: Path  # The folder that all of them lie in or below.


def list_sources(source: Path) -> Sources:
    """A folder is searched at any depth. A name that exists is never taken for a pattern."""
    if source.is_file():
        return Sources([source], source.parent)
    if source.is_dir():
        paths, root = list(walk_files(source, SUFFIXES)), source
    else:
        fixed = list(itertools.takewhile(_is_literal, _prefixes(source)))
        root = fixed[-1]
        if root == source:
            raise InputError(f"{source}: there is no such file or folder")
        matches = sorted(glob.glob(str(source.relative_to(root)), root_dir=root, recursive=True))
        found = (_files(root / match) for match in matches)
        paths = list(dict.fromkeys(itertools.chain.from_iterable(found)))
    if not paths:
        raise InputError(f"{source} gives no image or video ({', '.join(sorted(SUFFIXES))})")
    return Sources(paths, root)


def _prefixes(path: Path) -> list[Path]:
    return [*reversed(path.parents), path]


def _is_literal(path: Path) -> bool:
    return path.exists() or glob.escape(path.name) == path.name


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from walk_files(path, SUFFIXES)
    elif path.suffix.lower() in SUFFIXES:
        yield path


def is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES


def read_sources(paths: Iterable[Path]) -> Iterator[Frame | InputError]:
    """Each file's frames in turn, and where a file cannot be read further, the reason."""
    for path in paths:
        try:
            if is_video(path):
                for image, seconds, number in video.read_frames(path):
                    yield Frame(image, path, number, seconds)
            else:
                yield Frame(images.read_image(path), path)
        except InputError as error:
            yield error


def _from_array(pixels: np.ndarray) -> Image.Image:
    is_colour = pixels.ndim == 3 and pixels.shape[2] in (3, 4) and pixels.dtype == np.uint8
    if pixels.size == 0 or not (pixels.ndim == 2 or is_colour):
        found = f"{pixels.dtype} {pixels.shape}"
        raise InputError(f"an array must be (H, W) or uint8 (H, W, 3), not {found}")
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))


def open_source(source: Source | Sequence[Source]) -> Iterator[Frame | InputError]:
    if isinstance(source, (str, os.PathLike)):
        yield from read_sources(list_sources(Path(source)).paths)
    elif isinstance(source, (Image.Image, np.ndarray)):
        yield Frame(
            images.to_rgb(_from_array(source) if isinstance(source, np.ndarray) else source)
        )
    elif isinstance(source, (list, tuple)):
        for item in source:
            yield from open_source(item)
    else:
        raise TypeError(f"source must be a path, image, array or list, not {type(source).__name__}")
