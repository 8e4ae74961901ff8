"""The limits on a candidate's size and latency."""

from functools import cached_property
from random import Random

from uavkernels.errors import InputError
from uavkernels.models.networks.architecture import Architecture
from uavkernels.models.networks.config import AutoUAVFormerConfig
from uavkernels.search.evolution import propose
from uavkernels.search.extraction import Extractor
from uavkernels.search.settings import SearchSettings
from uavkernels.search.stopwatch import Stopwatch

NOTHING_FITS = "found no candidate within the limits on its parameters and its latency"


class Budget:
    """Times candidates against the `reference`, which is the one most like the model's own."""

    def __init__(
        self, extractor: Extractor, settings: SearchSettings, reference_ms: float | None = None
    ) -> None:
        self.supernet, self.settings = extractor.supernet, settings
        assert isinstance(extractor.job.config, AutoUAVFormerConfig)
        self.reference = self.supernet.space.nearest(extractor.job.config)
        self._extractor, self._known_reference_ms = extractor, reference_ms
        self._latencies: dict[Architecture, float] = {}

    @cached_property
    def stopwatch(self) -> Stopwatch:
        detector, split = self._extractor.detector(self.reference), self._extractor.job.validation
        return Stopwatch(detector, split, self._known_reference_ms)

    def fits(self, architecture: Architecture) -> bool:
        """Return whether a candidate may be scored. A front has room for any latency."""
        limits, parameters = self.settings, self.supernet.count_parameters(architecture)
        if not limits.min_parameters <= parameters <= limits.max_parameters:
            return False
        return limits.front or self._is_fast_enough(architecture)

    def refuse_if_impossible(self) -> None:
        limits, space = self.settings, self.supernet.space
        least, most = map(self.supernet.count_parameters, (space.smallest(), space.largest()))
        if max(least, limits.min_parameters) > min(most, limits.max_parameters):
            raise InputError(
                f"no candidate has from min_parameters {limits.min_parameters:,} to max_parameters "
                f"{limits.max_parameters:,}: the space spans {least:,} to {most:,}"
            )
        if not self._is_fast_enough(space.smallest()):
            stated = limits.model_dump(include={"max_latency_ms", "min_speedup"}, exclude_none=True)
            raise InputError(
                f"no candidate meets {' and '.join(f'{n} {v:g}' for n, v in stated.items())}: "
                f"the smallest takes {self.latency_ms(space.smallest()):.1f} ms for a frame here, "
                f"and the model's own architecture {self.stopwatch.reference_ms:.1f} ms"
            )
        if not propose(space, [], 1, 0, self.fits, Random(0)):
            raise InputError(NOTHING_FITS)

    def latency_ms(self, architecture: Architecture) -> float:
        """Return the time for a whole frame, which is measured only once."""
        if architecture == self.reference:
            return self.stopwatch.reference_ms
        if architecture not in self._latencies:
            detector = self._extractor.detector(architecture)
            self._latencies[architecture] = self.stopwatch.latency_ms(detector)
        return self._latencies[architecture]

    def _is_fast_enough(self, architecture: Architecture) -> bool:
        limits = self.settings
        if limits.max_latency_ms is None and limits.min_speedup is None:
            return True
        return self.latency_ms(architecture) <= limits.limit_ms(self.stopwatch.reference_ms)
