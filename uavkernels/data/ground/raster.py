"""A raster that labels can be placed on."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from uavkernels.data import images
from uavkernels.data.frames import MOST_ENLARGEMENT, Frame
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.errors import InputError

SAMPLES_ALONG_A_SIDE, SAMPLE_SIDE = 3, 64  # Of the pixels that a fingerprint is made from.
CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])


@dataclass(frozen=True, eq=False)
class Raster:
    """Holds a TIFF that lies on the map.

    Attributes:
        path: Its file.
        frame: Its pixels, at their own resolution.
        georeference: Where they lie.
        pixel_size: The metres of a pixel along x and y.
        is_height_model: Whether it has one band of floats, as a model of heights does.
    """

    path: Path
    frame: Frame
    georeference: RasterGeoreference
    pixel_size: tuple[float, float]
    is_height_model: bool

    @classmethod
    def open(cls, path: Path, bands: Sequence[int] | None = None) -> Self:
        """Open a file as prediction does, and raise InputError if it has no place on the map."""
        from uavkernels.data.rasters import open_raster

        frame = open_raster(path, bands)
        georeference, pixel_size = frame.georeference, frame.pixel_size()
        if not isinstance(georeference, RasterGeoreference) or pixel_size is None:
            raise InputError(f"{path} holds no coordinate system and transform")
        is_height_model = frame.band_count == 1 and frame.dtype.startswith("float")
        return cls(path, frame, georeference, pixel_size, is_height_model)

    @property
    def size(self) -> tuple[int, int]:
        """Return its width and height."""
        return self.frame.size

    @property
    def metres_per_pixel(self) -> float:
        """Return the side of a square with a pixel's area on the ground."""
        return math.sqrt(math.prod(self.pixel_size))

    def at_resolution(self, metres: float | None) -> Frame:
        """Return its pixels as a model of so many metres per pixel sees them, or as they are."""
        if metres is None:
            return self.frame
        if max(self.pixel_size) > MOST_ENLARGEMENT * metres:
            raise InputError(
                f"{self.path} has {max(self.pixel_size):.3g} m per pixel, which is over "
                f"{MOST_ENLARGEMENT} times the model's {metres:.3g} m"
            )
        return self.frame.resized(self.frame.size_at(metres))

    @cached_property
    def corners(self) -> np.ndarray:
        """Return the longitude and latitude (4, 2) of its corners, row by row."""
        return self.georeference.to_map(CORNERS * self.size)

    @cached_property
    def sphere(self) -> tuple[np.ndarray, float]:
        """Return the geocentric centre and the radius of a sphere around it, in metres."""
        from uavkernels.data.projections import to_geocentric

        points = to_geocentric(self.corners)
        middle = points.mean(0)
        return middle, float(np.linalg.norm(points - middle, axis=1).max())

    @cached_property
    def fingerprint(self) -> str:
        """Return a text by which it is known wherever it lies, and once it is given overviews."""
        from uavkernels.data import tiff

        content = hashlib.sha256(repr((self.size, self.georeference.transform)).encode())
        shares = (np.arange(SAMPLES_ALONG_A_SIDE) + 0.5) / SAMPLES_ALONG_A_SIDE
        spans = [
            [(int(share * side), min(int(share * side) + SAMPLE_SIDE, side)) for share in shares]
            for side in self.size[::-1]
        ]
        page = images.find_page(self.path, 0)
        with images.naming(self.path), tiff.open_page(self.path, page) as (stored, _):
            for window in itertools.product(*spans):
                content.update(stored.read(window=window).tobytes())
        return content.hexdigest()[:16]
