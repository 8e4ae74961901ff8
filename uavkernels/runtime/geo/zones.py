"""The named polygons that objects are counted in."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.path import Path as Outline

from uavkernels.data.geojson import Feature, read_features
from uavkernels.errors import InputError

OUTSIDE = "(outside)"  # The zone of whatever lies in no other.
_NAME_PROPERTIES = ("name", "zone", "label")
_NUMBER_PROPERTIES = ("id", "fid")


class Zones:
    """Holds a GeoJSON file's polygons. Those of one name are one zone.

    Args:
        path: The file, in any projection.

    Attributes:
        names: The zones in the file's order, and then `OUTSIDE`.

    Raises:
        InputError: The file cannot be read, has no polygon, or has points or lines.
    """

    def __init__(self, path: Path) -> None:
        features = [feature for feature in read_features(path) if feature.arrays()]
        if not features:
            raise InputError(f"{path} has no polygons to count in")
        key = _naming_property(features)
        self._polygons: dict[str, list[list[np.ndarray]]] = {}
        for feature in features:
            if not feature.polygons or min(len(rings[0]) for rings in feature.polygons) < 3:
                raise InputError(f"{path}: feature {feature.number} is no polygon, as a zone is")
            name = feature.properties.get(key)
            own = self._polygons.setdefault(
                f"feature {feature.number}" if name in (None, "") else str(name), []
            )
            for rings in feature.polygons:
                own += _on_each_side_of_180(rings)
        self.names = list(dict.fromkeys([*self._polygons, OUTSIDE]))

    def count(self, positions: np.ndarray, labels: Sequence[str]) -> Counter[tuple[str, str]]:
        """Count objects in each zone that they lie in.

        Args:
            positions: The objects' longitudes and latitudes (N, 2).
            labels: The names of their classes.

        Returns:
            The counts, by the names of the zone and the class.
        """
        order = np.argsort(positions[:, 0])
        positions = positions[order]
        longitudes = positions[:, 0].copy()
        counts: Counter[tuple[str, str]] = Counter()
        is_outside = np.ones(len(order), bool)
        for name, polygons in self._polygons.items():
            found = [_find_inside(rings, positions, longitudes) for rings in polygons]
            inside = np.unique(np.concatenate(found))
            counts.update((name, labels[index]) for index in order[inside])
            is_outside[inside] = False
        counts.update((OUTSIDE, labels[index]) for index in order[is_outside])
        return counts


def _naming_property(features: list[Feature]) -> str:
    """Choose the property that names the zones: a usual one, else one with text, else an id."""
    filled = [
        (key, value)
        for feature in features
        for key, value in feature.properties.items()
        if value not in (None, "")
    ]
    keys = {key.lower(): key for key, _ in filled}
    choices = [keys[name] for name in _NAME_PROPERTIES if name in keys]
    choices += [key for key, value in filled if isinstance(value, str)]
    choices += [keys[name] for name in _NUMBER_PROPERTIES if name in keys]
    return choices[0] if choices else ""


def _on_each_side_of_180(rings: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return a polygon as it is, or twice if its longitudes jump from 180 to -180."""
    if not 180 < np.ptp(rings[0][:, 0]) < 360 or np.abs(rings[0][:, 0]).min() < 90:
        return [rings]
    eastern = [np.column_stack([ring[:, 0] % 360, ring[:, 1]]) for ring in rings]
    return [eastern, [ring - (360, 0) for ring in eastern]]


def _find_inside(
    rings: list[np.ndarray], positions: np.ndarray, longitudes: np.ndarray
) -> np.ndarray:
    """Return the indices of the positions in a polygon. They must be sorted by longitude."""
    (west, south), (east, north) = rings[0].min(axis=0), rings[0].max(axis=0)
    near = np.arange(longitudes.searchsorted(west), longitudes.searchsorted(east, "right"))
    near = near[(south <= positions[near, 1]) & (positions[near, 1] <= north)]
    if len(near) == 0:
        return near
    outline, *holes = (Outline(ring).contains_points(positions[near]) for ring in rings)
    return near[outline & ~np.any(holes, axis=0)]
