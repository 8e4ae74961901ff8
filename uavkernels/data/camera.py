"""Projects a photo onto flat ground, from where its camera was and how it pointed."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from uavkernels.data.georeference import Georeference

# Degrees below the horizon. At this angle, one degree of error moves a position by a fifth of its
# distance, and nearer to the horizon by far more.
LEAST_DEPRESSION = 5
# For each EXIF orientation, the matrix that takes an upright pixel's offset to the sensor's.
_TO_SENSOR = {
    1: ((1, 0), (0, 1)),
    2: ((-1, 0), (0, 1)),
    3: ((-1, 0), (0, -1)),
    4: ((1, 0), (0, -1)),
    5: ((0, 1), (1, 0)),
    6: ((0, 1), (-1, 0)),
    7: ((0, -1), (-1, 0)),
    8: ((0, -1), (1, 0)),
}


@dataclass(frozen=True)
class Camera(Georeference):
    """Places a photo as a pinhole camera above level ground.

    Ground points are metres (N, 3) from the Earth's centre, so that all photos share them.

    Attributes:
        longitude: The camera's longitude in degrees.
        latitude: Its latitude.
        altitude: Its metres above the ground.
        yaw: The degrees clockwise from north in which it points.
        pitch: Its degrees above the horizon, so that -90 is straight down.
        roll: Its degrees clockwise about its line of sight, which turn it after yaw and pitch.
        focal_length: Its focal length in the photo's pixels.
        width: The upright photo's width in pixels.
        height: Its height.
        orientation: The EXIF orientation that turns the sensor's picture into the one shown.
        editor: The program that saved the photo again, if it may have turned the pixels.
    """

    longitude: float
    latitude: float
    altitude: float
    yaw: float
    pitch: float
    roll: float
    focal_length: float
    width: int
    height: int
    orientation: int = 1
    editor: str | None = None

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        from uavkernels.data import projections

        return projections.from_geocentric(self.to_ground(pixels))

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        from uavkernels.data import projections

        return self.from_ground(projections.to_geocentric(positions))

    def from_ground(self, points: np.ndarray) -> np.ndarray:
        """Return the pixels (N, 2) of ground points, or NaN for those behind the camera."""
        offsets, _ = self._look_at(points)
        return offsets + self.centre

    def to_ground(self, pixels: np.ndarray) -> np.ndarray:
        """Return the ground points of pixels (N, 2), or NaN for those too near the horizon."""
        offsets = (pixels - self.centre) / self.focal_length
        rays = np.column_stack([offsets, np.ones(len(offsets))]) @ self._axes
        fall = rays @ self.north_east_down[2]
        least = np.linalg.norm(rays, axis=1) * math.sin(math.radians(LEAST_DEPRESSION))
        return self.eye + rays * (self.altitude / np.where(fall >= least, fall, np.nan))[:, None]

    def view_quality(self, points: np.ndarray) -> np.ndarray:
        """Rate how well the photo shows ground points (N, 3).

        Returns:
            Its pixels for a square metre at each (N,), faded to 0 at its edges and beyond them.
        """
        offsets, depths = self._look_at(points)
        fade = np.maximum(1 - (offsets / self.centre) ** 2, 0).prod(axis=1)
        reach = self.altitude / math.sin(math.radians(LEAST_DEPRESSION))
        fade[np.linalg.norm(points - self.eye, axis=1) > reach] = 0
        return np.nan_to_num(fade * self.focal_length**2 * self.altitude / depths**3)

    @cached_property
    def north_east_down(self) -> np.ndarray:
        """Return the three directions at the camera, as rows (3, 3)."""
        longitude, latitude = math.radians(self.longitude), math.radians(self.latitude)
        east = np.array([-math.sin(longitude), math.cos(longitude), 0])
        down = -math.cos(latitude) * np.array([east[1], -east[0], math.tan(latitude)])
        return np.array([np.cross(east, down), east, down])

    @cached_property
    def eye(self) -> np.ndarray:
        """Return the camera's own point (3,)."""
        from uavkernels.data import projections

        (below,) = projections.to_geocentric(np.array([[self.longitude, self.latitude]]))
        return below - self.altitude * self.north_east_down[2]

    @property
    def centre(self) -> np.ndarray:
        """Return the pixel (2,) on the line of sight."""
        return np.array([self.width, self.height]) / 2

    @cached_property
    def _axes(self) -> np.ndarray:
        """Return the directions of the upright photo's x and y and of the line of sight."""
        from scipy.spatial.transform import Rotation

        turn = Rotation.from_euler("ZYX", [self.yaw, self.pitch, self.roll], degrees=True)
        forward, right, down = turn.as_matrix().T @ self.north_east_down
        return np.vstack([np.transpose(_TO_SENSOR[self.orientation]) @ [right, down], forward])

    def _look_at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return points' pixels from the centre and their depths, or NaN behind the camera."""
        seen = (points - self.eye) @ self._axes.T
        depths = np.where(seen[:, 2] > 0, seen[:, 2], np.nan)
        return seen[:, :2] * (self.focal_length / depths)[:, None], depths


@dataclass(frozen=True)
class Unplaced(Georeference):
    """Stands for a photo whose GPS tags are not enough to place it. Every position is NaN.

    Attributes:
        cause: What is missing or wrong.
    """

    cause: str

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        return np.full(np.shape(pixels), np.nan)

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        return np.full(np.shape(positions), np.nan)

    def metres_between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.full(len(starts), np.nan)
