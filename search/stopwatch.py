"""Times candidates on whole frames, from pixels to boxes, with the runner that will predict."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from uavkernels.data.dataset import Split
from uavkernels.models.deploy.detector import Detector
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.search.extraction import ignoring_crowds
from uavkernels.search.fitness import thinned
from uavkernels.timing import wall_seconds, warm_seconds

ROUNDS = 3
MOST_FRAMES, ROUND_SECONDS = (
    6,
    0.1,
)  # A round has as many frames as the reference does in this time.


class Stopwatch:
    """Runs each detector by turns with a reference, so that a busy moment slows both alike.

    Args:
        reference: The detector that all others are measured against.
        split: The pictures to choose a few frames from.
        reference_ms: What the reference takes for a frame. By default it is measured.
    """

    def __init__(
        self, reference: Detector, split: Split, reference_ms: float | None = None
    ) -> None:
        self._reference = reference
        first = next(iter(thinned(split, 1).images()))
        seconds = warm_seconds(lambda: _predict(reference, first))
        count = min(MOST_FRAMES, max(1, int(ROUND_SECONDS / seconds)))
        self._frames = list(thinned(split, count).images())
        if reference_ms is None:
            (own,) = self._time([reference], 3 * ROUNDS)
            reference_ms = round(1000 * float(np.median(own, axis=0).mean()), 2)
        self.reference_ms = reference_ms

    def latency_ms(self, detector: Detector, rounds: int = ROUNDS) -> float:
        """Return the mean milliseconds for a frame, as if the machine were as when it started."""
        own, reference = self._time([detector, self._reference], rounds)
        ratio = np.average(np.median(own / reference, axis=0), weights=reference.min(axis=0))
        return round(self.reference_ms * float(ratio), 2)

    def _time(self, detectors: Sequence[Detector], rounds: int) -> np.ndarray:
        """Return seconds (detectors, rounds, frames), after a round that makes plans and graphs."""
        seconds = np.zeros((len(detectors), 1 + rounds, len(self._frames)))
        for turn, frame, which in np.ndindex(1 + rounds, len(self._frames), len(detectors)):
            seconds[which, turn, frame] = wall_seconds(
                partial(_predict, detectors[which], self._frames[frame])
            )
        return seconds[:, 1:]


def _predict(detector: Detector, frame: Image.Image) -> None:
    with ignoring_crowds():
        list(detector.find([frame], SCORE_FLOOR))
