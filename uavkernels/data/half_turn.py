"""Finds whether a program has turned a photo upside down, from the ground that another shares.

No tag tells, as such programs turn the thumbnail too. So both photos are laid on the ground each
way up. Only the right way brings their pixels together, to within the error of the GPS.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from scipy import ndimage, signal

from uavkernels.data.camera import Camera

_HALF_TURNED = {1: 3, 2: 4, 3: 1, 4: 2, 5: 7, 6: 8, 7: 5, 8: 6}  # EXIF orientations.
_SIDE = 96  # The pixels along each photo. At this size a few degrees of yaw do not matter.
_MOST_SHIFT = 6.0  # Metres by which the two photos may disagree.
_LEAST_SHARED = 0.2  # Of a photo's ground.
# The right way must correlate so well, and so many times better than the other way.
_LEAST_CORRELATION, _LEAST_LEAD = 0.35, 1.7

Photo = tuple[Path, Camera]


def right_way_up(photo: Photo, neighbour: Photo) -> Camera | None:
    """Compare a photo that was saved again with one that may overlap it.

    Args:
        photo: Its file, and its camera as the tags state it.
        neighbour: Those of the other photo, which may have been turned too.

    Returns:
        The camera that fits the photo's pixels, or None if they do not settle that.
    """
    camera = photo[1]
    middle, beside = camera.to_ground(np.add(camera.centre, [(0, 0), (1, 0)]))
    cell = float(np.linalg.norm(beside - middle)) / _scale(camera)
    if np.isnan(cell):
        return None
    steps = np.mgrid[-_SIDE:_SIDE, -_SIDE:_SIDE].reshape(2, -1).T
    ground = middle + cell * steps @ camera.north_east_down[:2]
    reach = min(round(_MOST_SHIFT / cell), _SIDE // 4)
    others = [view for _, view in _views(neighbour, ground)]
    fits = [
        (max(_correlation(view, other, reach) for other in others), way)
        for way, view in _views(photo, ground)
    ]
    (worse, _), (better, way) = sorted(fits, key=lambda fit: fit[0])
    return way if better >= max(_LEAST_CORRELATION, _LEAST_LEAD * worse) else None


def _scale(camera: Camera) -> float:
    return _SIDE / max(camera.width, camera.height)


def _views(photo: Photo, ground: np.ndarray) -> Iterator[tuple[Camera, np.ndarray]]:
    """Yield each way up that a photo may be, with its detail at a square of points, or NaN."""
    path, camera = photo
    width, height = (max(1, round(side * _scale(camera))) for side in (camera.width, camera.height))
    with JpegImageFile(path) as image:
        image.draft("L", (_SIDE, _SIDE))
        upright = ImageOps.exif_transpose(image).convert("L")
    grey = np.asarray(upright.resize((width, height), Image.Resampling.BOX), float)
    detail = ndimage.gaussian_filter(grey, 0.7) - ndimage.gaussian_filter(grey, 3)
    ways = [camera]
    if camera.editor is not None:
        ways.append(replace(camera, orientation=_HALF_TURNED[camera.orientation]))
    for way in ways:
        x, y = np.nan_to_num(way.from_ground(ground) * _scale(camera) - 0.5, nan=-1).T
        view = ndimage.map_coordinates(detail, [y, x], order=1, cval=np.nan)
        yield way, view.reshape(2 * _SIDE, 2 * _SIDE)


def _correlation(one: np.ndarray, other: np.ndarray, reach: int) -> float:
    """Return how well two views agree at the best shift of up to so many cells, from 0 to 1."""

    def sums(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return signal.correlate(np.pad(ours, reach), theirs, "valid", "fft")

    in_one, in_other = np.isfinite(one).astype(float), np.isfinite(other).astype(float)
    one, other = np.nan_to_num(one), np.nan_to_num(other)
    shared = sums(in_one, in_other)
    # A grey level's worth is added, so that blank ground agrees with nothing.
    energy = (sums(one**2, in_other) + shared) * (sums(in_one, other**2) + shared)
    is_enough = shared > max(1, _LEAST_SHARED * in_one.sum())
    return float((sums(one, other)[is_enough] / np.sqrt(energy[is_enough])).max(initial=0))
