"""Writes `detections.geojson`, with a point for each object that has a position."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from uavkernels.data.frames import Frame
from uavkernels.data.own_files import MAP_FILE
from uavkernels.errors import InputError
from uavkernels.files import append_whole, printable, replacing
from uavkernels.runtime.geo.survey import DEGREE_DIGITS, MapObject, is_placed_photo, objects_of
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.photo_store import PhotoStore
from uavkernels.runtime.writers.row_file import RowFile
from uavkernels.runtime.writers.source_index import SourceIndex

_FOOTER = b"]}\n"


class _Features(RowFile):
    """Has a feature on each line, and is a whole collection after each addition.

    A comma comes before each feature but the first, so that adding changes no earlier line.
    """

    HEADER = b'{"type": "FeatureCollection", "features": [\n'
    ROW_START = b'{"type": "Feature", '

    def __init__(self, path: Path, index: SourceIndex) -> None:
        super().__init__(path)
        self._index = index
        self._is_whole = False
        if path.exists() and path.stat().st_size > 0:
            with path.open("rb") as file:
                is_ours = file.read(len(self.HEADER)) == self.HEADER
                self._earlier = set(map(self.source_of, self.rows(file))) if is_ours else {None}
                if None in self._earlier:
                    raise InputError(
                        f"{path} has been saved by another program, and adding to it could lose "
                        "that work; rename it, or choose another folder"
                    )
                file.seek(-len(_FOOTER) - 1, os.SEEK_END)
                self._is_whole = file.read() == b"\n" + _FOOTER

    def source_of(self, row: bytes) -> str | None:
        try:
            return self._index.file_of(json.loads(row)["properties"]["source"])
        except (ValueError, KeyError, TypeError, AttributeError):
            return None

    def rows(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the features, less half of one that a crash left at the end."""
        for line in file:
            if line.endswith(b"\n") and line not in (self.HEADER, _FOOTER):
                yield line.removeprefix(b",")

    def open(self, only_adds: bool = False) -> None:
        if not self._is_whole:
            self.path.touch()
            self._rewrite()

    def add(self, source: str, rows: bytes) -> None:
        if source in self._earlier:
            super().add(source, rows)
        elif rows:
            end = self.path.stat().st_size - len(_FOOTER)
            comma = b"," if end > len(self.HEADER) else b""
            os.truncate(self.path, end)
            try:
                append_whole(self.path, comma + b",".join(rows.splitlines(keepends=True)) + _FOOTER)
            except OSError:
                append_whole(self.path, _FOOTER)
                raise

    def _rewrite(self) -> None:
        with replacing(self.path) as new:
            new.write(self.HEADER)
            new.writelines(b"," * (n > 0) + row for n, row in enumerate(self._current_rows()))
            new.write(_FOOTER)


def _feature(found: MapObject) -> str:
    properties: dict[str, object] = {"class": found.label, "score": round(found.score, 6)}
    properties["source"] = printable(str(found.source))
    for name, metres in (("width_m", found.width_m), ("height_m", found.height_m)):
        properties[name] = None if math.isnan(metres) else round(metres, 3)
    for name, side in zip(("x0", "y0", "x1", "y1"), found.box, strict=True):
        properties[name] = round(side, 2)
    position = round(found.longitude, DEGREE_DIGITS), round(found.latitude, DEGREE_DIGITS)
    geometry = {"type": "Point", "coordinates": position}
    return json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}) + "\n"


class GeoJsonWriter(Writer):
    """Writes a raster's objects as they come, and the photos' at the end, each once."""

    takes_parts = True

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._features = _Features(destination.folder / MAP_FILE, destination.index)
        self._photos = PhotoStore(self._features.path, destination.index)

    def outputs(self) -> list[Path]:
        return [self._features.path]

    def __enter__(self) -> Self:
        self._photos.open()
        self._features.open()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._photos.close()
            for photo in self._photos.counted_once() if self._photos.has_changed else ():
                file = self.destination.index.file_of(str(photo.source))
                self._add(file, photo)
                self._features.finish(file, replaces=True)
        finally:
            self._features.close()

    def write(self, frame: Frame, result: Result) -> None:
        file = self.destination.index[frame.path].file
        if is_placed_photo(result):
            self._photos.add_photo(file, result)
        else:
            self._add(file, result)

    def finish(self, source: Path, replaces: bool) -> None:
        for rows in (self._features, self._photos):
            rows.finish(self.destination.index[source].file, replaces)

    def _add(self, file: str, result: Result) -> None:
        self._features.add(file, "".join(map(_feature, objects_of(result))).encode())
