"""What sets each benchmark's scoring apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from uavkernels.errors import InputError

ANY_SIZE = (0.0, 1e10)
_TEN_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10))


def _mean_at(points: np.ndarray, recall: np.ndarray, precision: np.ndarray) -> float:
    return float(np.append(precision, 0)[np.searchsorted(recall, points)].mean())


def _area(recall: np.ndarray, precision: np.ndarray) -> float:
    return float(np.diff(recall, prepend=0) @ precision)


def _bins(**bounds: tuple[float, float]) -> dict[str, tuple[float, float]]:
    return {name: (low**2, high**2) for name, (low, high) in bounds.items()}


@dataclass(frozen=True)
class Protocol:
    """One benchmark's rules. The defaults are COCO's."""

    name: str
    # From the recall and the best later precision at each true detection, to AP.
    average: Callable[[np.ndarray, np.ndarray], float]
    thresholds: tuple[float, ...] = _TEN_THRESHOLDS
    caps: tuple[int, ...] = ()  # Recall is given at each, and AP at the last.
    sizes: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # Areas, ends included.
    caps_first_rows: bool = False  # A cap takes an image's first rows, not each class's best.
    weights_classes: bool = False  # A class counts once for each image that holds it.
    masks_regions: bool = False  # Objects and detections in ignored regions are removed.
    crowds_are_missed: bool = False  # A crowd absorbs detections, but also lowers the recall.
    crowds_overlap_by_share: bool = True  # By the share of the detection inside, not by IoU.
    counts_boxes_without_area: bool = False  # Nothing can match them, so each is a miss.
    ignores_difficult: bool = False
    last_pixel_included: bool = False  # So a box is one pixel wider and higher.
    best_object_only: bool = False  # A detection is false if the object it fits best is taken.
    hits_by_centre: bool = False  # A hit has its centre in the object's box, whatever their IoU.


_at_101_points = partial(_mean_at, np.linspace(0, 1, 101))
COCO = Protocol(
    "coco",
    _at_101_points,
    caps=(1, 10, 100),
    sizes=_bins(small=(0, 32), medium=(32, 96), large=(96, 1e5)),
)
AITOD = Protocol(
    "aitod",
    _at_101_points,
    caps=(1, 100, 1500),
    sizes=_bins(very_tiny=(0, 8), tiny=(8, 16), small=(16, 32), medium=(32, 1e5)),
)
VISDRONE = Protocol(
    "visdrone",
    _area,
    caps=(1, 10, 100, 500),
    caps_first_rows=True,
    weights_classes=True,
    masks_regions=True,
    crowds_are_missed=True,
    counts_boxes_without_area=True,
)
DOTA = Protocol(
    "dota",
    partial(_mean_at, np.arange(0, 1.1, 0.1)),
    thresholds=(np.nextafter(0.5, 1),),  # An IoU must be strictly above a half.
    crowds_overlap_by_share=False,
    ignores_difficult=True,
    last_pixel_included=True,
    best_object_only=True,
)
# For loose labels. The one threshold lets any detection match whose centre is inside.
CENTRES = Protocol("centres", _at_101_points, thresholds=(0.0,), hits_by_centre=True)
# A cap for each image would depend on how a raster happens to be cut.
RASTER = replace(COCO, name="raster", caps=())
PROTOCOLS = {own.name: own for own in (COCO, VISDRONE, AITOD, DOTA, CENTRES, RASTER)}


def protocol_named(name: str) -> Protocol:
    """Return the protocol that a user names."""
    if name not in PROTOCOLS:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {name!r}")
    return PROTOCOLS[name]
