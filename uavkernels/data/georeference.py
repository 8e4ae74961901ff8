"""Where a picture lies on the map.

Positions are longitude and latitude in degrees of WGS 84. Pixels are x and y in the upright
picture, whose top left corner is (0, 0). rasterio is imported only once a position is asked for.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from rasterio.io import DatasetReader


class Georeference(ABC):
    """Converts between a picture's pixels and positions on the ground."""

    @abstractmethod
    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        """Find where pixels lie on the ground.

        Args:
            pixels: x and y (N, 2).

        Returns:
            Longitude and latitude (N, 2), which are NaN for a pixel that shows no ground.
        """

    @abstractmethod
    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        """Find where positions lie in the picture.

        Args:
            positions: Longitude and latitude (N, 2).

        Returns:
            x and y (N, 2), which may be outside the picture, or NaN if there are none.
        """

    def metres_per_pixel(self, pixel: tuple[float, float]) -> tuple[float, float]:
        """Measure a pixel on the ground, whatever the units and the scale of the projection.

        Args:
            pixel: The x and y at which to measure, such as the picture's centre.

        Returns:
            The metres of a step along x and of one along y, which are NaN if it shows no ground.
        """
        steps = np.add(pixel, [(1, 0), (0, 1)])
        along_x, along_y = self.metres_between(np.array([pixel, pixel]), steps).tolist()
        return along_x, along_y

    def metres_between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the distances on the ground (N,) from some pixels (N, 2) to others, or NaN."""
        from uavkernels.data import projections

        points = projections.to_geocentric(self.to_map(np.concatenate([starts, ends])))
        return np.linalg.norm(points[: len(starts)] - points[len(starts) :], axis=1)


@dataclass(frozen=True)
class RasterGeoreference(Georeference):
    """Places a raster by an affine transform, in any coordinate system.

    Attributes:
        transform: The a, b, c, d, e and f by which the pixel (x, y) lies at
            (a x + b y + c, d x + e y + f).
        crs: The coordinate system, as WKT or as a code like "EPSG:32617".
    """

    transform: tuple[float, ...]
    crs: str

    @classmethod
    def of(cls, raster: "DatasetReader") -> Self | None:
        """Read the georeference of a raster.

        Args:
            raster: A file that rasterio has opened.

        Returns:
            None unless it has both a transform and a coordinate system that is tied to the Earth.
        """
        crs, transform = raster.crs, raster.transform
        if not crs or not (crs.is_geographic or crs.is_projected):
            return None
        if transform.is_identity or transform.is_degenerate or not np.isfinite(transform).all():
            return None
        return cls(tuple(transform)[:6], crs.to_wkt())

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        from uavkernels.data import projections

        matrix = np.reshape(self.transform, (2, 3))
        return projections.to_wgs84(pixels @ matrix[:, :2].T + matrix[:, 2], self.crs)

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        from uavkernels.data import projections

        matrix = np.reshape(self.transform, (2, 3))
        offsets = projections.from_wgs84(positions, self.crs) - matrix[:, 2]
        if projections.parse_crs(self.crs).is_geographic:
            offsets[:, 0] = projections.wrap_longitude(offsets[:, 0])
        return offsets @ np.linalg.inv(matrix[:, :2]).T

    def scaled(self, x_factor: float, y_factor: float) -> Self:
        """Return the georeference of the raster with its width and height multiplied so."""
        a, b, c, d, e, f = self.transform
        transform = a / x_factor, b / y_factor, c, d / x_factor, e / y_factor, f
        return replace(self, transform=transform)
