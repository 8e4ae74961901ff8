"""Reads one GeoJSON file's features as objects with classes, and outlines of labelled ground."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from uavkernels.data.formats.labels import LABELLED_AREA
from uavkernels.data.formats.split_names import is_plain_split
from uavkernels.data.formats.text import checked_file
from uavkernels.data.geojson import Feature, read_features
from uavkernels.data.ground.raster import Raster
from uavkernels.data.names import folded
from uavkernels.errors import InputError

# Properties are compared less their letter case and underscores. The first group that a file has
# holds the class.
CLASS_PROPERTIES = (
    ("class", "classname", "label", "labelname", "category", "categoryname", "species"),
    ("name", "type", "kind"),
    ("classid", "labelid", "categoryid"),
)
SOURCE_PROPERTIES = ("source", "imagepath")
NO_PROPERTY = "none"
DEFAULT_CLASS = "object"
MOST_UNREPEATED_NAMES = 20
LEAST_FILLED = 0.25  # Of the box around a multi-polygon. With less, its parts are separate objects.
_AREA = re.compile(r"(?i)labell?ed[-_ ]?areas?")
_NO_CLASS_WORD = re.compile(r"(?i)labels?|annotations?|boxes|polygons|points|detections|\d*")


@dataclass(frozen=True)
class Shapes:
    """Holds a file's objects and outlines, in longitude and latitude.

    Attributes:
        file: The file.
        numbers: The number (N,) of each object's feature.
        names: Each object's class.
        sources: The raster that each object names, or "".
        vertices: Those of all the objects (V, 2).
        starts: Where (N + 1,) each object's vertices start.
        metres: The width and height (N, 2) of each point, and zeros for the others.
        outlines: The rings of each polygon around labelled ground.
        remarks: What the user should know of how the file was read.
    """

    file: Path
    numbers: np.ndarray
    names: list[str]
    sources: list[str]
    vertices: np.ndarray
    starts: np.ndarray
    metres: np.ndarray
    outlines: list[list[np.ndarray]]
    remarks: list[str]

    def near(self, raster: Raster) -> np.ndarray:
        """Return the objects that may reach into a raster, so that only those are projected."""
        middle, radius = raster.sphere
        low, high = self._geocentric_bounds
        distances = np.linalg.norm(middle.clip(low, high) - middle, axis=1)
        return np.flatnonzero(distances <= radius + self.metres.max(1))

    def boxes_on(self, raster: Raster, rows: np.ndarray) -> np.ndarray:
        """Return the boxes (R, 4) of the objects at rising rows, in a raster's pixels."""
        if len(rows) == 0:
            return np.zeros((0, 4))
        counts = np.diff(self.starts)
        is_wanted = np.isin(np.arange(len(counts)), rows).repeat(counts)
        pixels = raster.georeference.to_pixels(self.vertices[is_wanted])
        low, high = _bounds(pixels, counts[rows].cumsum() - counts[rows])
        halves = self.metres[rows] / raster.pixel_size / 2
        # Rounding takes off the noise of projecting, so that a box's side keeps to a pixel's edge.
        return np.hstack([low - halves, high + halves]).round(3)

    def outlines_on(self, raster: Raster) -> list[list[np.ndarray]]:
        """Return the outlines in a raster's pixels."""
        return [list(map(raster.georeference.to_pixels, rings)) for rings in self.outlines]

    @cached_property
    def _geocentric_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        from uavkernels.data.projections import to_geocentric

        return _bounds(to_geocentric(self.vertices), self.starts[:-1])


def _bounds(points: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)


def is_area_file(file: Path) -> bool:
    """Return whether a file's name says that all its polygons outline labelled ground."""
    return _AREA.search(file.stem) is not None


def read_shapes(
    file: Path, class_property: str | None, rasters: Sequence[Path], assumed_crs: str | None
) -> Shapes:
    """Read a file.

    Args:
        file: The GeoJSON file.
        class_property: The property that holds the class, or "none". By default the file tells.
        rasters: The set's rasters. A file that is named as one of them is not named for a class.
        assumed_crs: The projection of a file that names none, and cannot be in degrees.
    """
    every = read_features(checked_file(file), assumed_crs)
    features, outlines, remarks = [], [], []
    for feature in every:
        texts = (value for value in feature.properties.values() if isinstance(value, str))
        if is_area_file(file) or any(_AREA.fullmatch(text.strip()) for text in texts):
            if feature.lines or feature.points:
                raise _bad(file, feature, f"a {LABELLED_AREA} must be a polygon")
            outlines += feature.polygons
        elif feature.arrays():
            features.append(feature)
    if empty := [feature.number for feature in every if not feature.arrays()]:
        remarks.append(
            f"{file}: left out {len(empty)} features that have no geometry; "
            f"the first is feature {empty[0]}"
        )

    classes = _classes(file, features, class_property, rasters, remarks)
    numbers, names, sources, vertices, metres = [], [], [], [np.zeros((0, 2))], []
    for feature, name in zip(features, classes, strict=True):
        values = {_plain(key): value for key, value in feature.properties.items()}
        source = next((_as_text(values[key]) for key in SOURCE_PROPERTIES if key in values), "")
        for own in _objects_of(file, feature):
            numbers.append(feature.number)
            names.append(name)
            sources.append(source)
            vertices.append(own)
            metres.append(_size_of_point(file, feature, values) if len(own) == 1 else (0, 0))
    return Shapes(
        file,
        np.array(numbers, int),
        names,
        sources,
        np.concatenate(vertices),
        np.cumsum(list(map(len, vertices))),
        _with_usual_sizes(file, numbers, names, np.array(metres, float).reshape(-1, 2), remarks),
        outlines,
        remarks,
    )


def _objects_of(file: Path, feature: Feature) -> list[np.ndarray]:
    """Return the vertices of each object that a feature stands for."""
    if any((line[0] != line[-1]).any() for line in feature.lines):
        raise _bad(file, feature, "it is a line; draw each object as a polygon or a rectangle")
    parts = [rings[0] for rings in feature.polygons] + feature.lines
    if len(parts) > 1:
        filled = sum(np.ptp(part, axis=0).prod() for part in parts)
        if filled >= LEAST_FILLED * np.ptp(np.concatenate(parts), axis=0).prod():
            parts = [np.concatenate(parts)]
    return parts + feature.points


def _size_of_point(file: Path, feature: Feature, values: dict[str, Any]) -> tuple[float, float]:
    for keys, factor in (
        (("widthm", "heightm"), 1),
        (("diameterm", "diameterm"), 1),
        (("radiusm", "radiusm"), 2),
    ):
        if all(_as_text(values.get(key)) for key in keys):
            width, height = (factor * _as_metres(file, feature, values[key]) for key in keys)
            return width, height
    return math.nan, math.nan


def _with_usual_sizes(
    file: Path, numbers: list[int], names: list[str], metres: np.ndarray, remarks: list[str]
) -> np.ndarray:
    """Points that were added to a layer of detections have no size, so they get their class's."""
    is_missing, classes = np.isnan(metres[:, 0]), np.array(list(map(folded, names)), str)
    for name in np.unique(classes[is_missing]):
        own = classes == name
        known = metres[own & (metres[:, 0] > 0)]
        if len(known) == 0:
            raise InputError(
                f"{file}, feature {numbers[(own & is_missing).argmax()]}: it is a point, which has "
                "no size; draw polygons, or give the points their sizes in metres, in a property "
                "diameter_m or radius_m, or in width_m and height_m"
            )
        metres[own & is_missing] = np.median(known, axis=0)
    if is_missing.any():
        remarks.append(
            f"{file}: {is_missing.sum()} points have no size, and get the median of their class; "
            f"the first is feature {numbers[is_missing.argmax()]}"
        )
    return metres


def _as_metres(file: Path, feature: Feature, value: Any) -> float:
    try:
        if 0 <= (metres := float(value)) < math.inf:
            return metres
    except (TypeError, ValueError, OverflowError):
        pass
    raise _bad(file, feature, f"its size is {str(value)[:40]!r}, and not a number of metres")


def _classes(
    file: Path,
    features: Sequence[Feature],
    stated: str | None,
    rasters: Sequence[Path],
    remarks: list[str],
) -> list[str]:
    """Return each feature's class, and add a remark for anything that was assumed."""
    if stated == NO_PROPERTY or not features:
        return [DEFAULT_CLASS] * len(features)
    keys = dict.fromkeys(key for feature in features for key in feature.properties)
    key = _class_property(file, features, list(keys), stated)
    if key is None:
        name = _class_by_file_name(file, rasters)
        advice = f"; if {' or '.join(keys)} does, give --format geojson:PROPERTY" if keys else ""
        remarks.append(f"{file}: no property names a class, so all objects are {name!r}{advice}")
        return [name] * len(features)

    names = _column(features, key)
    known = {folded(name): name for name in names if name}
    if "" in names:
        first = features[names.index("")]
        if len(known) != 1:
            raise _bad(file, first, f"its {key} is empty, as in {names.count('')} features in all")
        (only,) = known.values()
        remarks.append(
            f"{file}: {names.count('')} features have no {key}, and are taken to be {only!r} like "
            f"all the others; the first is feature {first.number}"
        )
        return [name or only for name in names]
    if stated is None and len(known) == len(names) > MOST_UNREPEATED_NAMES:
        raise InputError(
            f"{file}: every feature has another {key}, which can't be its class; name the "
            f"property with --format geojson:PROPERTY, or give --format geojson:{NO_PROPERTY}"
        )
    return names


def _class_property(
    file: Path, features: Sequence[Feature], keys: Sequence[str], stated: str | None
) -> str | None:
    if stated is not None:
        fitting = [key for key in keys if folded(key) == folded(stated)]
        if not fitting:
            raise InputError(f"{file} has no property {stated!r}, only {', '.join(keys) or 'none'}")
        return stated if stated in fitting else fitting[0]
    for group in CLASS_PROPERTIES:
        columns = {key: tuple(_column(features, key)) for key in keys if _plain(key) in group}
        columns = {key: column for key, column in columns.items() if any(column)}
        if len(set(columns.values())) > 1:
            raise InputError(
                f"{file}: the class may be in the property {' or '.join(columns)}; choose as in "
                f"--format geojson:{next(iter(columns))}"
            )
        if columns:
            return next(iter(columns))
    return None


def _class_by_file_name(file: Path, rasters: Sequence[Path]) -> str:
    """A layer for each class is usual in QGIS, as in trees.geojson or cars_train_2.geojson."""
    stem = file.stem
    for raster in rasters:
        if stem.startswith(raster.stem) and not stem[len(raster.stem) :][:1].isalpha():
            stem = stem[len(raster.stem) :]
            break
    words = (word.rstrip("0123456789") for word in re.split(r"[-_ .]+", stem))
    own = [word for word in words if not (_NO_CLASS_WORD.fullmatch(word) or is_plain_split(word))]
    return " ".join(own) or DEFAULT_CLASS


def _column(features: Sequence[Feature], key: str) -> list[str]:
    return [_as_text(feature.properties.get(key)) for feature in features]


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # QGIS writes a column of decimals as 1.0.
    return "" if value is None else str(value).strip()


def _plain(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).lower()


def _bad(file: Path, feature: Feature, problem: str) -> InputError:
    return InputError(f"{file}, feature {feature.number}: {problem}")
