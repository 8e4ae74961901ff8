"""CPU kernels for the plain layers, and the optimiser, on which training spends most.

They are not public ops. `is_suited` says whether a layer's kernel can take a call, and callers use
PyTorch's own layers for every other. Like our other kernels, they have no second derivative.
"""

import torch
from torch import Tensor

from uavkernels.ops import checks, dispatch, extension
from uavkernels.ops.torch_internals import is_transformed
from uavkernels.ops.training.batch_norm import batch_norm
from uavkernels.ops.training.dense import conv2d, has_input_gradient, linear
from uavkernels.ops.training.newton_schulz import orthogonalise
from uavkernels.ops.training.resizing import LONGEST_SIDE, interpolate

__all__ = [
    "LONGEST_SIDE",
    "batch_norm",
    "conv2d",
    "has_input_gradient",
    "interpolate",
    "is_suited",
    "linear",
    "orthogonalise",
]


def is_suited(x: Tensor, weight: Tensor) -> bool:
    """Return whether a call is eager, in float32 on a CPU, and has a weight that is tracked."""
    if torch.compiler.is_compiling() or not (x.is_cpu and torch.is_grad_enabled()):
        return False
    return (
        type(x) is Tensor
        and weight.is_cpu
        and weight.requires_grad
        and x.dtype == weight.dtype == torch.float32
        and x.numel() > 0
        and not (checks.autocast_enabled("cpu") or is_transformed() or torch.jit.is_tracing())
        # As `dispatch.select` would find, more slowly. A step asks this hundreds of times.
        and dispatch.requested() in (None, "cpu")
        and not extension.load_error
    )
