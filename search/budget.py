"""The limits on a candidate's size and latency."""

from random import Random

import numpy as np
import torch

from uavkernels.errors import InputError
from uavkernels.models.deploy.plan.runner import try_to_plan
from uavkernels.models.networks.architecture import Architecture
from uavkernels.search.evolution import propose
from uavkernels.search.settings import SearchSettings
from uavkernels.search.supernet import Supernet
from uavkernels.timing import median_seconds

TIMED_RUNS = 5
NOTHING_FITS = "found no candidate within min_parameters, max_parameters and max_latency_ms"


class Budget:
    def __init__(self, supernet: Supernet, settings: SearchSettings, size: tuple[int, int]) -> None:
        self.supernet, self.settings, self.size = supernet, settings, size
        self._latencies: dict[Architecture, float] = {}

    def fits(self, architecture: Architecture) -> bool:
        limits = self.settings
        if (
            not limits.min_parameters
            <= self.supernet.count_parameters(architecture)
            <= limits.max_parameters
        ):
            return False
        return (
            limits.max_latency_ms is None or self.latency_ms(architecture) <= limits.max_latency_ms
        )

    def refuse_if_impossible(self) -> None:
        limits, space = self.settings, self.supernet.space
        least, most = map(self.supernet.count_parameters, (space.smallest(), space.largest()))
        if max(least, limits.min_parameters) > min(most, limits.max_parameters):
            raise InputError(
                f"no candidate has from min_parameters {limits.min_parameters:,} to max_parameters "
                f"{limits.max_parameters:,}: the space spans {least:,} to {most:,}"
            )
        if (
            limits.max_latency_ms is not None
            and self.latency_ms(space.smallest()) > limits.max_latency_ms
        ):
            raise InputError(
                f"no candidate meets max_latency_ms {limits.max_latency_ms:g}: "
                f"the smallest takes {self.latency_ms(space.smallest()):.1f} ms here"
            )

        if not propose(space, [], 1, 0, self.fits, Random(0)):
            raise InputError(NOTHING_FITS)

    @torch.no_grad()
    def latency_ms(self, architecture: Architecture) -> float:
        """Time the fused model on one input, once, as a detector would run it."""
        if architecture not in self._latencies:
            model = self.supernet.extract(architecture).fuse()
            if (plan := try_to_plan(model, self.size)) is not None:
                pixels = np.full((1, *self.size, 3), 128, np.uint8)
                seconds = median_seconds(lambda: plan(pixels), TIMED_RUNS)
            else:
                images = torch.full((1, 3, *self.size), 0.5).to(model.encoder.position)
                # The copy to the CPU waits for a GPU.
                seconds = median_seconds(lambda: model(images).boxes.cpu(), TIMED_RUNS)
            self._latencies[architecture] = 1000 * seconds
        return self._latencies[architecture]
