"""The runs of frames in time that a source stands for: videos, streams and series of images."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from uavkernels.data.addresses import camera_device, has_misplaced_at, is_address, without_secrets
from uavkernels.data.ahead import read_ahead
from uavkernels.data.frames import Frame
from uavkernels.data.sources import Source, is_video, list_sources, read_file, read_frames
from uavkernels.data.video import decode_frames
from uavkernels.errors import InputError

FPS = 30.0  # Of images, unless the user says otherwise.


class Clip(NamedTuple):
    """Holds frames that follow one another in time.

    Attributes:
        path: The video, or the folder of the images, which each frame states too. A live source's
            is made of its address. Pictures in memory have None.
        name: A relative path to name its outputs by.
        frames: They are read as they are iterated, once.
        address: For a live source, its URL without secrets, or its device.
    """

    path: Path | None
    name: Path
    frames: Iterable[Frame]
    address: str | None = None


def list_clips(
    source: "Source | int",
    fps: float = FPS,
    duration: float | None = None,
    reconnect: float | None = None,
) -> list[Clip]:
    """List a source's clips. Nothing is opened or connected to until their frames are read.

    Args:
        source: A URL, a camera's device or number, or whatever `Detector.predict` takes.
        fps: The frames a second of images and of pictures in memory, which have no times.
        duration: The seconds of each clip to read. By default all of it is read.
        reconnect: For how many seconds to wait for a live source after a break. By default there
            is no limit.

    Returns:
        One clip for each video, and one for the images of each folder, in the order of their names.
    """
    duration = math.inf if duration is None else duration
    reconnect = math.inf if reconnect is None else reconnect
    if not 0 < fps < math.inf:
        raise InputError(f"fps must be above 0, not {fps}")
    if not duration > 0:
        raise InputError(f"duration must be above 0 seconds, not {duration}")
    if not reconnect >= 0:
        raise InputError(f"reconnect must be 0 seconds or more, not {reconnect}")
    if isinstance(source, (int, os.PathLike)):
        source = str(source)
    if isinstance(source, str) and (is_address(source) or camera_device(source)):
        clips = [_live_clip(source, duration, reconnect)]
    elif isinstance(source, str):
        clips = _clips_of_files([source], fps)
    elif isinstance(source, (list, tuple)) and source and all(map(_is_path, source)):
        clips = _clips_of_files(source, fps)
    else:
        clips = [Clip(None, Path(), _timed(read_frames(source), None, fps))]
    return [clip._replace(frames=_until(clip.frames, duration)) for clip in clips]


def _is_path(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def _live_clip(text: str, duration: float, reconnect: float) -> Clip:
    from uavkernels.data.live import LiveSource
    from uavkernels.data.live_connection import SCHEMES

    device = camera_device(text)
    shown = device or without_secrets(text)
    scheme, is_url, place = text.partition("://")
    if device is None and not (is_url and scheme.lower() in SCHEMES):
        starts = ", ".join(f"{known}://" for known in SCHEMES)
        raise InputError(f"{shown} cannot be read: an address must be text that starts {starts}")
    if has_misplaced_at(text):
        raise InputError(
            "the address has an @ after a /, ? or #. In a password, write those as %2F, %3F and "
            "%23; after the host, write @ as %40"
        )
    place = shown.partition("://")[2] or Path(shown).name
    path = Path("-".join(re.findall(r"[a-zA-Z0-9.]+", place))[:100].strip(".") or "stream")
    return Clip(path, path, LiveSource(device or text, shown, path, duration, reconnect), shown)


def _clips_of_files(sources: Iterable[str | os.PathLike[str]], fps: float) -> list[Clip]:
    clips, images = [], {}  # The images are by their folder.
    for source in map(Path, sources):
        paths, root = list_sources(source)
        for path in sorted(paths, key=_in_counting_order):
            if is_video(path):
                clips.append(Clip(path, path.relative_to(root), read_ahead(decode_frames(path))))
                continue
            if path.parent not in images:
                images[path.parent] = list[Path]()
                # A pattern may pick only some of a folder's images, and another pattern others.
                series = path.parent if source.is_dir() else path.with_name(f"{path.name}-series")
                name = Path(root.resolve().name) if series == root else series.relative_to(root)
                frames = _timed(_read_images(images[path.parent]), series, fps)
                clips.append(Clip(series, name, read_ahead(frames)))
            images[path.parent].append(path)
    return clips


def _read_images(paths: list[Path]) -> Iterator[Frame | None]:
    """Yield None for a damaged image, and raise the first such error after the last image."""
    errors = []
    for path in paths:
        try:
            yield from (frame.in_memory() for frame in read_file(path))
        except InputError as error:
            errors.append(str(error))
            yield None
    if errors:
        more = f"; so it is with {len(errors) - 1} more" if len(errors) > 1 else ""
        raise InputError(errors[0] + more)


def _in_counting_order(path: Path) -> list[str | int]:
    """Put 2.jpg before 10.jpg."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _timed(frames: Iterable[Frame | None], path: Path | None, fps: float) -> Iterator[Frame]:
    """Number frames that belong to no one video, and give times to those that have none."""
    for number, frame in enumerate(frames):
        if frame is not None:
            seconds = frame.seconds or number / fps
            yield replace(frame, path=path, number=number, seconds=seconds, is_whole_file=False)


def _until(frames: Iterable[Frame], seconds: float) -> Iterator[Frame]:
    yield from itertools.takewhile(lambda frame: frame.seconds < seconds, frames)
