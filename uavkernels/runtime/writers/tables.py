"""Writes `detections.csv`, with a row for each box, and `counts.csv`."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from uavkernels.data.frames import Frame
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.errors import DataWarning
from uavkernels.runtime.geo.survey import DEGREE_DIGITS, is_placed_photo
from uavkernels.runtime.results import Result
from uavkernels.runtime.writers.base import Destination, Writer
from uavkernels.runtime.writers.csv_file import CsvFile
from uavkernels.runtime.writers.photo_store import PhotoStore

if TYPE_CHECKING:
    from uavkernels.runtime.geo.zones import Zones

DETECTIONS_FILE, COUNTS_FILE = "detections.csv", "counts.csv"
PHOTOS = "(photos)"  # The source of the counts that all the placed photos give together.
_FRAME_COLUMNS = ("source", "frame", "seconds")
_BOX_COLUMNS = ("label", "class_index", "category_id", "score", "x0", "y0", "x1", "y1")
_NO_ZONE = ""

Counts = Counter[tuple[str, str]]  # By the names of the zone and the class.


class CsvWriter(Writer):
    """Writes each box, and how many objects of each class each frame has, even if none.

    Args:
        destination: The folder, the sources and the classes.
        zones: The polygons in each of which to count whatever has a position.
        is_survey: Whether placed photos, which overlap, are counted together at the end. They are
            in any case in a folder whose earlier photos were.
    """

    takes_parts = True

    def __init__(
        self, destination: Destination, zones: "Zones | None" = None, is_survey: bool = False
    ) -> None:
        super().__init__(destination)
        folder, index = destination.folder, destination.index
        self._boxes = CsvFile(
            folder / DETECTIONS_FILE,
            (*_FRAME_COLUMNS, *_BOX_COLUMNS),
            further=("longitude", "latitude"),
            needs_further=True,
            index=index,
        )
        self._counts = CsvFile(
            folder / COUNTS_FILE,
            (*_FRAME_COLUMNS, "label", "count"),
            further=("zone",),
            needs_further=zones is not None,
            index=index,
        )
        self._photos, self._zones = PhotoStore(self._counts.path, index), zones
        self._is_survey = is_survey or self._photos.has_earlier
        self._labels = [destination.classes[own].name for own in sorted(destination.wanted)]
        # Of the frame that is being written:
        self._so_far: Counts = Counter()
        self._latest: Result | None = None

    def outputs(self) -> list[Path]:
        return [self._boxes.path, self._counts.path]

    def __enter__(self) -> Self:
        for rows in (self._photos, self._boxes, self._counts):
            rows.open()
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as closing:
            closing.callback(self._counts.close)
            closing.callback(self._boxes.close)
            self._photos.close()
            if self._photos.has_changed:
                self._count_photos()

    def write(self, frame: Frame, result: Result) -> None:
        file, positions = self.destination.index[frame.path].file, result.lonlat
        where = result.source, result.frame, result.seconds
        rows = []
        for found, position in zip(result.detections, positions.tolist(), strict=True):
            names = found.label, found.class_index, found.category_id
            numbers = round(found.score, 6), *(round(side, 2) for side in found.box)
            degrees = ("" if math.isnan(own) else round(own, DEGREE_DIGITS) for own in position)
            rows.append((*where, *names, *numbers, *degrees))
        self._boxes.add_values(file, rows)
        labels = np.array([found.label for found in result.detections], object)
        is_placed = ~np.isnan(positions[:, 0])
        self._so_far.update((_NO_ZONE, label) for label in labels[~is_placed])
        if self._is_survey and is_placed_photo(result):
            self._photos.add_photo(file, result)
        else:
            self._so_far += self._count(positions[is_placed], labels[is_placed].tolist())
        self._latest = result

    def end_frame(self, frame: Frame) -> None:
        result, counts, self._so_far = self._latest, self._so_far, Counter()
        assert result is not None
        if self._is_survey and is_placed_photo(result):
            zones = []  # Only its boxes in the sky are its own to count.
        elif isinstance(result.georeference, RasterGeoreference):
            zones = self._zone_names()
        else:
            zones = [_NO_ZONE]
        where = result.source, result.frame, result.seconds
        self._add_counts(self.destination.index[frame.path].file, where, zones, counts)

    def finish(self, source: Path, replaces: bool) -> None:
        self._so_far = Counter()
        for rows in (self._boxes, self._counts, self._photos):
            rows.finish(self.destination.index[source].file, replaces)

    def _zone_names(self) -> list[str]:
        return [_NO_ZONE] if self._zones is None else self._zones.names

    def _count(self, positions: np.ndarray, labels: list[str]) -> Counts:
        if self._zones is None or not labels:
            return Counter((_NO_ZONE, label) for label in labels)
        return self._zones.count(positions, labels)

    def _count_photos(self) -> None:
        photos, file = self._photos.counted_once(), self.destination.index.file_of(PHOTOS)
        if photos:
            labels = [found.label for photo in photos for found in photo.detections]
            counts = self._count(np.concatenate([photo.lonlat for photo in photos]), labels)
            self._add_counts(file, (PHOTOS, "", ""), self._zone_names(), counts)
        self._counts.finish(file, replaces=True)
        if photos and self._counts.has_further and self._zones is None:
            message = (
                f"{self._counts.path} now counts all the photos without zones, as this run has none"
            )
            warnings.warn(message, DataWarning, stacklevel=2)

    def _add_counts(
        self, file: str, where: tuple[object, ...], zones: Iterable[str], counts: Counts
    ) -> None:
        """Add a row for each of the zones and each class, and for whatever else was counted."""
        keys = dict.fromkeys([*itertools.product(zones, self._labels), *counts])
        rows = ((*where, label, counts[zone, label], zone) for zone, label in keys)
        self._counts.add_values(file, rows)
