"""Says why pictures or boxes have no position, once for each cause."""

import warnings

import numpy as np

from uavkernels.data.camera import LEAST_DEPRESSION, Camera, Unplaced
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.errors import DataWarning
from uavkernels.runtime.results import Result


class PositionNotes:
    """Gathers what keeps results off the map, or makes their place doubtful."""

    def __init__(self) -> None:
        self._sources: dict[str, dict[str, None]] = {}  # For each note, in order and once each.
        self._kinds: set[type] = set()

    def add(self, result: Result) -> None:
        """Look at one result."""
        self._kinds.add(type(result.georeference))
        for note in _notes_on(result):
            self._sources.setdefault(note, {})[result.source or "a picture in memory"] = None

    def warn(self) -> None:
        """Give a warning for each cause, which names the first of its sources."""
        for note, (first, *others) in self._sources.items():
            more = f" and {len(others)} more" if others else ""
            warnings.warn(f"{first}{more}: {note}", DataWarning, stacklevel=3)
        if {Camera, RasterGeoreference} <= self._kinds:
            message = "rasters and photos are counted apart, so an object in both counts in each"
            warnings.warn(message, DataWarning, stacklevel=3)


def _notes_on(result: Result) -> list[str]:
    georeference, notes = result.georeference, []
    if georeference is None:
        return [
            "no positions, as it is neither a JPEG with GPS tags nor a GeoTIFF with a transform "
            "and a coordinate system on the Earth. World files and control points are not used, "
            "but gdalwarp makes such a GeoTIFF from them"
        ]
    if isinstance(georeference, Unplaced):
        return [f"no positions, as {georeference.cause}"]
    is_photo = isinstance(georeference, Camera)
    if np.isnan(result.lonlat).any():
        sky = f"above the horizon or within {LEAST_DEPRESSION} degrees of it"
        notes.append(f"no position for boxes {sky if is_photo else 'outside the projection'}")
    if isinstance(georeference, Camera) and georeference.editor is not None:
        notes.append(
            f"saved again by {georeference.editor}. If that turned or cropped the picture, "
            "its positions are wrong, so use the camera's own file"
        )
    return notes
