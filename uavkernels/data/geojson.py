"""Reads the features of a GeoJSON file in any projection, as QGIS and ogr2ogr save them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uavkernels.errors import InputError

# As in "EPSG:32617", "urn:ogc:def:crs:OGC:1.3:CRS84" and ".../def/crs/EPSG/0/32617".
_CRS_CODE = re.compile(r"\b(EPSG|ESRI|OGC|IGNF)[:/](?!def:)(?:[\d.]*[:/])?(\w+)", re.IGNORECASE)


@dataclass(frozen=True)
class Feature:
    """Holds one feature. Each array has longitudes and latitudes (N, 2) in WGS 84.

    Attributes:
        number: Its place in the file, from 1.
        properties: Its attributes.
        polygons: The rings of each of its polygons: the outline, and then any holes.
        lines: The vertices of each of its lines.
        points: An array (1, 2) for each of its points.
    """

    number: int
    properties: dict[str, Any]
    polygons: list[list[np.ndarray]] = field(default_factory=list)
    lines: list[np.ndarray] = field(default_factory=list)
    points: list[np.ndarray] = field(default_factory=list)

    def arrays(self) -> list[np.ndarray]:
        """Return all its rings, lines and points, of which a null or empty geometry has none."""
        return [*(ring for rings in self.polygons for ring in rings), *self.lines, *self.points]


def read_features(path: Path, assumed_crs: str | None = None) -> list[Feature]:
    """Read a collection of features, one feature, or a bare geometry.

    Args:
        path: The file. Its `crs` member names the projection, and with none it is in degrees.
        assumed_crs: The projection of a file that names none and cannot be in degrees. By default
            such a file is refused.

    Returns:
        Every feature, in the file's order, without heights.

    Raises:
        InputError: The file cannot be read, is no GeoJSON, or is in an unknown projection.
    """
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not GeoJSON ({error}); in QGIS, export the layer as GeoJSON"
        ) from None
    try:
        features = [_read_feature(*own) for own in enumerate(_list_features(content), 1)]
        _convert_to_wgs84(features, _stated_crs(content), assumed_crs)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return features


def _list_features(content: Any) -> list[Any]:
    kind = content.get("type") if isinstance(content, dict) else None
    if kind == "FeatureCollection" and isinstance(content.get("features"), list):
        return content["features"]
    if kind == "Feature":
        return [content]
    if kind is not None and ("coordinates" in content or "geometries" in content):
        return [{"geometry": content}]
    raise ValueError("it is JSON, but holds no GeoJSON features")


def _read_feature(number: int, content: Any) -> Feature:
    try:
        feature = Feature(number, dict(content.get("properties") or {}))
        for kind, coordinates in _single_parts(content["geometry"]):
            if kind == "Polygon":
                feature.polygons.append([_vertices(ring) for ring in coordinates])
            elif kind == "LineString":
                feature.lines.append(_vertices(coordinates))
            elif kind == "Point":
                feature.points.append(_vertices([coordinates]))
            else:
                raise ValueError(f"{kind!r} is no type of geometry")
    except KeyError as error:
        raise ValueError(f"feature {number} lacks the member {error}") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"feature {number} is malformed ({error})") from None
    return feature


def _single_parts(geometry: Any) -> Iterator[tuple[str, Any]]:
    """Yield the type and coordinates of each point, line and polygon that is not empty."""
    if geometry is None:
        return
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _single_parts(member)
        return
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    yield from ((kind.removeprefix("Multi"), part) for part in parts if part not in ([], [[]]))


def _vertices(positions: Any) -> np.ndarray:
    vertices = np.array([position[:2] for position in positions], float)
    if vertices.shape[1:] != (2,) or not np.isfinite(vertices).all():
        raise ValueError("each position needs two numbers")
    return vertices


def _stated_crs(content: dict[str, Any]) -> str | None:
    """Return the code in the `crs` member. Only a code is used, as GDAL would open an address."""
    if content.get("crs") is None:
        return None
    stated = json.dumps(content["crs"])
    if (code := _CRS_CODE.search(stated)) is None:
        raise ValueError(f"its crs has no code like EPSG:32617, but is {stated[:200]}")
    return f"urn:ogc:def:crs:{code[1].upper()}::{code[2]}"


def _convert_to_wgs84(features: list[Feature], crs: str | None, assumed_crs: str | None) -> None:
    """Convert all the vertices in place, and in one call, as each call is slow to set up."""
    from uavkernels.data import projections

    arrays = [array for feature in features for array in feature.arrays()]
    if not arrays:
        return
    points = np.concatenate(arrays)
    if crs is None:
        crs = projections.WGS84 if (np.abs(points) <= (360, 90)).all() else assumed_crs
    if crs is None:
        raise ValueError(
            "it names no crs, and its coordinates are not longitude and latitude; "
            "export it again in EPSG:4326"
        )
    try:
        projections.parse_crs(crs)
    except ValueError:
        raise ValueError(f"its crs, {crs}, is unknown; export it again in EPSG:4326") from None
    positions = projections.to_wgs84(points, crs)
    start = 0
    for feature in features:
        for array in feature.arrays():
            array[:] = positions[start : start + len(array)]
            start += len(array)
            if np.isnan(array).any():
                raise ValueError(f"feature {feature.number} lies outside its crs, {crs[:60]}")
