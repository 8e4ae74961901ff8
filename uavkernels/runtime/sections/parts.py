"""The parts in which a raster's result comes, and how they are put together."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.frames import Frame
from uavkernels.runtime.results import Result


class Part(NamedTuple):
    """Holds a frame's result, or a part of it.

    Attributes:
        frame: The whole frame.
        result: Some of its detections, in its own pixels. No other part has their objects.
        done: The share of the frame that has been scanned, which is 1 in its last part.
    """

    frame: Frame
    result: Result
    done: float = 1


def join_results(parts: list[Result]) -> Result:
    """Return one result with the detections of all of a frame's parts, by falling score."""
    if len(parts) == 1:
        return parts[0]
    detections = (found for part in parts for found in part.detections)
    return replace(parts[0], detections=sorted(detections, key=lambda found: -found.score))


def concatenate(parts: list[DetectionArrays]) -> DetectionArrays:
    """Return the detections of all the parts, in their order."""
    return DetectionArrays(*map(np.concatenate, zip(*parts, strict=True)))


def by_falling_score(found: DetectionArrays) -> DetectionArrays:
    """Return the detections with the best first."""
    return found.take(np.argsort(-found.scores, kind="stable"))
