"""The activations in Triton. Their number is no constant, so one compiled kernel serves all."""

import triton
import triton.language as tl

from uavkernels.ops.convolution.activations import NAMES

RELU, SILU = (tl.constexpr(NAMES.index(name)) for name in ("relu", "silu"))


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp(-z))


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor) -> tl.tensor:
    if activation == RELU:
        z = tl.where(z < 0, 0.0, z)  # Unlike a maximum, it keeps a NaN.
    elif activation == SILU:
        z *= _sigmoid(z)
    return z


@triton.jit
def activate_with_slope(z: tl.tensor, activation: tl.tensor) -> tl.tuple:
    """Return the activation and its derivative."""
    slope = tl.full(z.shape, 1.0, tl.float32)
    if activation == RELU:
        slope = tl.where(z <= 0, 0.0, 1.0)
        z = tl.where(z < 0, 0.0, z)
    elif activation == SILU:
        gate = _sigmoid(z)
        z *= gate
        slope = gate + z * (1 - gate)
    return z, slope
