"""Keeps placed photos' results in a hidden file, as a later run's photos may overlap them."""

import json
from dataclasses import asdict
from pathlib import Path

from uavkernels.data.camera import Camera
from uavkernels.runtime.geo.survey import without_repeats
from uavkernels.runtime.results import Detection, Result
from uavkernels.runtime.writers.row_file import RowFile
from uavkernels.runtime.writers.source_index import SourceIndex


class PhotoStore(RowFile):
    """Has a line for each photo, with its camera and all its detections.

    Args:
        output: The file that is made from them. Once that is deleted, they are forgotten.
        index: The folder's sources.

    Attributes:
        has_earlier: Whether earlier runs have left photos in it.
        has_changed: Whether this run has added or replaced a photo.
    """

    ROW_START = b'{"source": '

    def __init__(self, output: Path, index: SourceIndex) -> None:
        super().__init__(output.with_name(f".uavkernels-photos-of-{output.name}.jsonl"))
        self._index = index
        self.has_earlier = output.exists() and self.path.exists()
        self.has_changed = False

    def source_of(self, row: bytes) -> str | None:
        photo = _parse(row)
        return None if photo is None else self._index.file_of(str(photo.source))

    def open(self, only_adds: bool = False) -> None:
        if not self.has_earlier:
            self.path.unlink(missing_ok=True)
        super().open(only_adds)

    def add_photo(self, file: str, photo: Result) -> None:
        """Add the result of a photo whose georeference is a `Camera`."""
        assert isinstance(photo.georeference, Camera)
        camera = asdict(photo.georeference)
        row = {"source": photo.source, "camera": camera, "detections": photo.detections}
        self.add(file, f"{json.dumps(row, default=vars)}\n".encode())
        self.has_changed = True

    def close(self) -> None:
        super().close()
        self.has_changed |= bool(self._replaced)
        if self.path.stat().st_size == 0:
            self.path.unlink()

    def counted_once(self) -> list[Result]:
        """Return every run's photos, with each object in one of them. It must be closed."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            return without_repeats(list(filter(None, map(_parse, file))))


def _parse(row: bytes) -> Result | None:
    try:
        content = json.loads(row)
        camera = Camera(**content["camera"])
        found = [Detection(**own) for own in content["detections"]]
        size = camera.width, camera.height
        return Result(content["source"], 0, 0.0, *size, found, georeference=camera)
    except (ValueError, KeyError, TypeError):
        return None
