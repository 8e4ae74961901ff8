"""Writes a picture with its boxes for each image, and a video of them for each video."""

import errno
import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from uavkernels.data.frames import Frame, ImageFrame
from uavkernels.data.overview import CropSheet, Overview
from uavkernels.data.sources import is_video
from uavkernels.data.video import VideoWriter
from uavkernels.errors import InputError
from uavkernels.files import blaming, partial_path, write_atomically
from uavkernels.runtime.results import Result
from uavkernels.runtime.sections.parts import join_results
from uavkernels.runtime.writers.base import Destination, Writer

CROPS = "crops"


def picture_name(name: str, kind: str = "boxes", page: int = 0) -> str:
    """Name a source's picture. Its whole name is kept, so that a.png and a.jpg get one each."""
    if is_video(Path(name)):
        return f"{name}.{kind}.mp4"
    return f"{name}.{kind}.jpg" if page == 0 else f"{name}.{page}.{kind}.jpg"


def encode_jpeg(picture: Image.Image, quality: int) -> bytes:
    """Encode in memory, since Pillow does not notice when a file takes only a part of a write."""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=quality, subsampling=0)
    return content.getvalue()


class PictureWriter(Writer):
    """Draws each result on its frame, or on what `backdrop` makes of that, such as a heatmap.

    A large raster gets an overview and a sheet of crops.
    """

    takes_parts = True

    def __init__(
        self,
        destination: Destination,
        kind: str = "boxes",
        backdrop: Callable[[Frame], Image.Image] | None = None,
    ) -> None:
        super().__init__(destination)
        self._kind, self._backdrop = kind, backdrop
        self._video: VideoWriter | None = None
        # Of the frame that is being written, either its results or the pictures of a large one.
        self._parts: list[Result] = []
        self._large: tuple[Overview, CropSheet] | None = None

    def outputs(self) -> Iterator[Path]:
        for source in self.destination.sources:
            yield from (self._file(source), self._file(source, kind=CROPS))

    def write(self, frame: Frame, result: Result) -> None:
        if frame.block is None or self._backdrop is not None:
            self._parts.append(result)
            return
        overview, crops = self._large = self._large or (Overview(frame), CropSheet(frame))
        marks = [found.mark() for found in result.detections]
        overview.add(marks)
        crops.add(marks, result.scores)

    def end_frame(self, frame: Frame) -> None:
        assert frame.path is not None
        parts, large = self._parts, self._large
        self._parts, self._large = [], None
        if large is None:
            backdrop = ImageFrame(self._backdrop(frame)) if self._backdrop else frame
            self._save(frame, join_results(parts).plot(backdrop), self._kind)
            return
        overview, crops = large
        self._save(frame, overview.picture(), self._kind)
        if (sheet := crops.picture()) is not None:
            self._save(frame, sheet, CROPS)
        else:
            self._file(frame.path, frame.number, CROPS).unlink(missing_ok=True)

    def _save(self, frame: Frame, picture: Image.Image, kind: str) -> None:
        assert frame.path is not None
        file = self._file(frame.path, frame.number, kind)
        with for_this_source_alone(frame.path), blaming(file):
            if is_video(frame.path):
                self._video = self._video or self._start_video(file)
                self._video.write(picture, frame.seconds)
                return
            try:
                content = encode_jpeg(picture, 92)
            except OSError as error:  # A side is too long for JPEG.
                raise ValueError(error) from None
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)

    def finish(self, source: Path, replaces: bool) -> None:
        self._parts, self._large = [], None
        video, self._video = self._video, None
        if video is None:
            return
        file = self._file(source)
        try:
            with for_this_source_alone(source), blaming(file):
                video.close()
                if replaces or not file.exists():
                    shutil.move(video.path, file)
        finally:
            video.path.unlink(missing_ok=True)

    def _file(self, source: Path, page: int = 0, kind: str | None = None) -> Path:
        name = self.destination.index[source].name
        return self.destination.folder / picture_name(name, kind or self._kind, page)

    def _start_video(self, file: Path) -> VideoWriter:
        """Encode under a hidden name, since an MP4 cannot be opened until it is complete."""
        file.parent.mkdir(parents=True, exist_ok=True)
        return VideoWriter(partial_path(self.destination.folder))


@contextmanager
def for_this_source_alone(source: Path, what: str = "picture") -> Iterator[None]:
    """Let the run go on where the source's name or size is at fault, and not the disk."""
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENAMETOOLONG:
            raise
        raise InputError(f"{source} gets no {what}: {error}") from None
