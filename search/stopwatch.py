"""Times candidates on whole frames, from pixels to boxes, with the runner that will predict."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from uavkernels.data.dataset import Split
from uavkernels.models.deploy.detector import Detector
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.search.extraction import ignoring_crowds
from uavkernels.search.fitness import thinned
from uavkernels.timing import warm_seconds

ROUNDS = 2
# Frames differ, as a crowd gets a second look. A round has as many as the reference does in time.
MOST_FRAMES, ROUND_SECONDS = 12, 0.3
# Inherited weights now and then see a crowd in clutter, and its second look outweighs many frames.
TRIMMED_SHARE = 0.25


class Stopwatch:
    """Runs each detector by turns with a reference, so that a busy moment slows both alike.

    Args:
        reference: The detector that all others are measured against.
        split: The pictures to choose a few frames from.
        reference_ms: What the reference takes for a frame. By default it is measured.
        frames: How many frames to time. By default it is a few, and fewer if they are slow.
    """

    def __init__(
        self, reference: Detector, split: Split, reference_ms: float | None = None, frames: int = 0
    ) -> None:
        self._reference = reference
        # On one thread, CPU time is what a quiet machine would take, whatever else runs here.
        is_serial = reference.runner.gpu_pixels is None and torch.get_num_threads() == 1
        self._clock = time.thread_time if is_serial else time.perf_counter
        first = next(iter(thinned(split, 1).images()))
        seconds = warm_seconds(lambda: _predict(reference, first))
        count = frames or min(MOST_FRAMES, max(1, int(ROUND_SECONDS / seconds)))
        self._frames = list(thinned(split, count).images())
        if reference_ms is None:
            reference_ms = round(1000 * float(self._time([reference], 2 * ROUNDS).mean()), 2)
        self.reference_ms = reference_ms

    def latency_ms(self, detector: Detector, trimmed: float = TRIMMED_SHARE) -> float:
        """Return the mean milliseconds for a frame, as if the machine were as when it started.

        That leaves out the share `trimmed` of the frames on which it does best against the
        reference, and as many on which it does worst.
        """
        own, reference = self._time([detector, self._reference], ROUNDS)
        cut = int(trimmed * len(own))
        usual = np.argsort(own / reference)[cut : len(own) - cut]
        return round(self.reference_ms * float(own[usual].sum() / reference[usual].sum()), 2)

    def _time(self, detectors: Sequence[Detector], rounds: int) -> np.ndarray:
        """Return each one's seconds for each frame, from that frame's quickest round."""
        seconds = np.zeros((len(detectors), 1 + rounds, len(self._frames)))
        for turn, frame, which in np.ndindex(1 + rounds, len(self._frames), len(detectors)):
            start = self._clock()
            _predict(detectors[which], self._frames[frame])
            seconds[which, turn, frame] = self._clock() - start
        return seconds[:, 1:].min(axis=1)  # The first makes the plans.


def _predict(detector: Detector, frame: Image.Image) -> None:
    with ignoring_crowds():
        list(detector.find([frame], SCORE_FLOOR))
