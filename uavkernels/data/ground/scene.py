"""A raster with its labelled ground, and what it has in common with other rasters."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from uavkernels.data.ground.cells import Area
from uavkernels.data.ground.raster import CORNERS, Raster

LEAST_OVERLAP = 1  # Pixels. Rasters that only touch have no ground in common.


@dataclass(frozen=True, eq=False)
class Scene:
    """Holds one raster of a split.

    Attributes:
        raster: Its pixels, at its own resolution.
        labelled: The ground that holds data, and on which every object is labelled.
        is_stated: Whether the labels outline that ground. Otherwise it is a guess.
    """

    raster: Raster
    labelled: Area
    is_stated: bool

    def record(self, area: Area) -> str:
        """Return a text for some of the ground, which weights list among their digests."""
        return f"{self.raster.fingerprint}:{area.as_text()}"

    def recorded(self, records: Collection[str]) -> Area:
        """Return this raster's ground that some texts of `record` stand for. Others are ignored."""
        start = f"{self.raster.fingerprint}:"
        own = [text.removeprefix(start) for text in records if text.startswith(start)]
        corners = [window.split(",") for text in own for window in text.split(";")]
        return self.labelled.cleared().with_boxes(np.array(corners, float))


class Overlaps:
    """Carries areas from some rasters over to others that show the same ground.

    Args:
        sources: The rasters that areas come from.
        targets: The rasters that they go to, which may be the same ones.
    """

    def __init__(self, sources: Sequence[Scene], targets: Sequence[Scene]) -> None:
        self._targets = targets
        middles, radii = zip(*(scene.raster.sphere for scene in sources), strict=True)
        tree, largest = KDTree(middles), max(radii)
        # For each target, the matrix (2, 3) from its pixels to those of each overlapping source.
        self._matrices: list[dict[int, np.ndarray]] = []
        for target in targets:
            middle, radius = target.raster.sphere
            near = tree.query_ball_point(middle, radius + largest, return_sorted=True)
            found = {i: _matrix_between(target.raster, sources[i].raster) for i in near}
            self._matrices.append({i: own for i, own in found.items() if own is not None})

    def sources_of(self, target: int) -> Iterable[int]:
        """Return the sources that overlap a target, with itself if it is among them."""
        return self._matrices[target].keys()

    def carry(self, areas: Sequence[Area], target: int, end: int | None = None) -> Area:
        """Return a target's ground that lies in any source's area, or any before index `end`."""
        carried = self._targets[target].labelled.cleared()
        for index, matrix in self._matrices[target].items():
            if (end is None or index < end) and areas[index].flags.any():
                carried |= _resampled(areas[index], matrix, carried)
        return carried


def _matrix_between(target: Raster, source: Raster) -> np.ndarray | None:
    """Over one survey, any two projections differ by little more than an affine transform."""
    if source is target:
        return np.eye(2, 3)
    in_target = target.georeference.to_pixels(source.corners)
    low, high = in_target.min(0).clip(0), np.minimum(in_target.max(0), target.size)
    if not (high - low > LEAST_OVERLAP).all():
        return None
    in_source = CORNERS * source.size
    return np.linalg.lstsq(np.column_stack([in_target, np.ones(4)]), in_source, rcond=None)[0].T


def _resampled(area: Area, matrix: np.ndarray, like: Area) -> Area:
    """Look up each of `like`'s cells in `area`, by its centre."""
    linear = matrix[:, :2] * like.side / area.side
    offset = linear.sum(1) / 2 + matrix[:, 2] / area.side - 0.5
    flags = ndimage.affine_transform(
        area.flags.T, linear, offset, like.flags.shape[::-1], order=0, mode="grid-constant"
    )
    return replace(like, flags=flags.T)
