"""Fast kernels and detectors for small objects in UAV imagery."""

from uavkernels import nn, ops
from uavkernels.nn.patching import patch
from uavkernels.ops.dispatch import backend

__all__ = ["backend", "nn", "ops", "patch"]
