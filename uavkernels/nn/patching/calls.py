"""Which calls of a swapped module our kernels take. The module's own code runs the others."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import extension
from uavkernels.ops.torch_internals import is_transformed


def is_plain_input(x: Any) -> bool:
    """Return whether our kernels take x. Tracers, `torch.func` and forward mode get torch's."""
    return (
        isinstance(x, Tensor)
        and not (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export() or is_transformed())
        and x.dim() == 4
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and (x.is_cuda or (x.is_cpu and extension.load_error is None))
    )
