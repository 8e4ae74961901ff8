"""Writes a picture with its boxes for each image, and a video of them for each video."""

import errno
import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from uavkernels.data.frames import Frame, ImageFrame
from uavkernels.data.sources import is_video
from uavkernels.data.video import VideoWriter
from uavkernels.errors import InputError
from uavkernels.files import blaming, partial_path, write_atomically
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer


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
    """Draws each result on its frame, or on what `backdrop` makes of that, such as a heatmap."""

    def __init__(
        self,
        destination: Destination,
        kind: str = "boxes",
        backdrop: Callable[[Frame], Image.Image] | None = None,
    ) -> None:
        super().__init__(destination)
        self._kind, self._backdrop = kind, backdrop
        self._video: VideoWriter | None = None

    def outputs(self) -> Iterator[Path]:
        return map(self._file, self.destination.sources)

    def write(self, frame: Frame, result: Result) -> None:
        assert frame.path is not None
        picture = result.plot(ImageFrame(self._backdrop(frame)) if self._backdrop else frame)
        file = self._file(frame.path, frame.number)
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

    def _file(self, source: Path, page: int = 0) -> Path:
        name = self.destination.index[source].name
        return self.destination.folder / picture_name(name, self._kind, page)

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
