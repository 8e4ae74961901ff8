"""Converts coordinates with rasterio. Points are arrays (N, 2), with east before north.

A point that is NaN, or that lies outside a projection, comes back as NaN. Importing rasterio is
slow, so this module is imported only when a picture or a file has a position.
"""

import ctypes
import functools

import numpy as np
import rasterio
from rasterio import _base, warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

WGS84 = "EPSG:4326"
_GEOCENTRIC = "EPSG:4978"

# PROJ downloads the grids of datums if the environment lets it, as conda's does. rasterio has no
# switch for that, so GDAL's own is called.
ctypes.CDLL(_base.__file__).OSRSetPROJEnableNetwork(0)


@functools.lru_cache(maxsize=64)
def parse_crs(text: str) -> CRS:
    """Return the coordinate system of some WKT or a code, and raise ValueError for an unknown one.

    GDAL would open a text that is a path or an address, so a file's own words must not come here.
    """
    with rasterio.Env():
        return CRS.from_user_input(text)


def to_wgs84(points: np.ndarray, crs: str) -> np.ndarray:
    """Return the longitude, from -180 to 180, and the latitude of points in a coordinate system."""
    positions = _transform(points, crs, WGS84)
    positions[np.abs(positions[:, 1]) > 90] = np.nan
    positions[:, 0] = wrap_longitude(positions[:, 0])  # Some rasters count on past 180.
    return positions


def wrap_longitude(degrees: np.ndarray) -> np.ndarray:
    """Return the same directions as angles from -180 to 180."""
    return degrees - 360 * np.round(degrees / 360)


def from_wgs84(positions: np.ndarray, crs: str) -> np.ndarray:
    """Return the points in a coordinate system of longitudes and latitudes."""
    return _transform(positions, WGS84, crs)


def to_geocentric(positions: np.ndarray) -> np.ndarray:
    """Return metres (N, 3) from the Earth's centre, in which distances are true everywhere."""
    return _transform(np.column_stack([positions, np.zeros(len(positions))]), WGS84, _GEOCENTRIC)


def from_geocentric(points: np.ndarray) -> np.ndarray:
    """Return the longitude and latitude of points (N, 3) in metres from the Earth's centre."""
    return _transform(points, _GEOCENTRIC, WGS84)[:, :2]


def _transform(points: np.ndarray, source: str, target: str) -> np.ndarray:
    converted = np.full(np.shape(points), np.nan)
    known = np.isfinite(points).all(axis=1)
    if not known.any():
        return converted
    try:
        with rasterio.Env():
            columns = np.asarray(points)[known].T.tolist()
            converted[known] = np.transpose(
                warp.transform(parse_crs(source), parse_crs(target), *columns)
            )
    except CPLE_BaseError:  # One point outside the projection fails the whole call.
        if len(points) > 1:
            halves = np.array_split(points, 2)
            return np.concatenate([_transform(half, source, target) for half in halves])
    converted[~np.isfinite(converted).all(axis=1)] = np.nan
    return converted
