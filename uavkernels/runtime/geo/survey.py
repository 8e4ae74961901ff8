"""The objects of many results on one map."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uavkernels.data.camera import Camera
from uavkernels.runtime.geo.notes import PositionNotes
from uavkernels.runtime.results import Result

DEGREE_DIGITS = 8  # Decimals that are saved, the last of which is a millimetre.


@dataclass(frozen=True)
class MapObject:
    """Describes one object on the ground.

    Attributes:
        label: The name of its class.
        score: The model's confidence, from 0 to 1.
        longitude: The longitude of its box's centre, in degrees of WGS 84.
        latitude: The latitude of that centre.
        width_m: The metres of ground across its box, or NaN if the box reaches the horizon.
        height_m: The metres of ground down its box, or NaN likewise.
        source: The path of the raster or photo in which it is counted.
        box: Its corners x0, y0, x1, y1 there, in pixels.
    """

    label: str
    score: float
    longitude: float
    latitude: float
    width_m: float
    height_m: float
    source: str | None
    box: tuple[float, float, float, float]


def is_placed_photo(result: Result) -> bool:
    """Return whether a result is of a photo on the map, which other photos may overlap."""
    return isinstance(result.georeference, Camera)


def objects_of(result: Result) -> list[MapObject]:
    """Return those of a result's detections that have a position."""
    places = np.hstack([result.lonlat, result.size_metres]).tolist()
    return [
        MapObject(
            found.label, found.score, longitude, latitude, width, height, result.source, found.box
        )
        for found, (longitude, latitude, width, height) in zip(
            result.detections, places, strict=True
        )
        if not math.isnan(longitude)
    ]


def without_repeats(photos: Sequence[Result]) -> list[Result]:
    """Return placed photos' results with each object in only one, and none without a position."""
    if not photos:
        return []
    from uavkernels.runtime.geo.overlap import count_once  # SciPy's geometry is slow to import.

    # The order in which the photos came must not decide a tie.
    return count_once(sorted(photos, key=lambda photo: str(photo.source)))


class Survey:
    """Puts results on the map, and counts an object once however many photos show it.

    Each raster is counted by itself. What has no position is left out, and a warning says why.

    Args:
        results: What `Detector.predict` or `Detector.stream` gave for rasters and drone photos.

    Attributes:
        objects: The rasters' objects, and then the photos'.
    """

    def __init__(self, results: Iterable[Result]) -> None:
        self.objects: list[MapObject] = []
        photos, notes = [], PositionNotes()
        for result in results:
            notes.add(result)
            if is_placed_photo(result):
                photos.append(result)
            else:
                self.objects += objects_of(result)
        for photo in without_repeats(photos):
            self.objects += objects_of(photo)
        notes.warn()

    def counts(self) -> Counter[str]:
        """Return how many objects there are, by the name of their class."""
        return Counter(own.label for own in self.objects)

    def counts_by_zone(self, zones: str | os.PathLike[str]) -> dict[str, Counter[str]]:
        """Count the objects in each of some polygons.

        Args:
            zones: A GeoJSON file of polygons, in any projection.

        Returns:
            The counts by class for every zone's name, and for "(outside)".
        """
        from uavkernels.runtime.geo.zones import Zones

        polygons = Zones(Path(zones))
        positions = np.reshape([(own.longitude, own.latitude) for own in self.objects], (-1, 2))
        counts = polygons.count(positions, [own.label for own in self.objects])
        by_zone: dict[str, Counter[str]] = {name: Counter() for name in polygons.names}
        for (zone, label), count in counts.items():
            by_zone[zone][label] = count
        return by_zone
