"""Reads what training runs leave, and compares them. It needs no torch."""

from uavkernels.experiments.comparing import RunComparison, compare
from uavkernels.experiments.groups import RunGroup, Spread
from uavkernels.experiments.runs import Run

__all__ = ["Run", "RunComparison", "RunGroup", "Spread", "compare"]
