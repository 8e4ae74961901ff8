"""Describes a call to the CUDA extension."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.gpu import availability

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # As in csrc/cuda/kernels.h.


def _describe(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.data_ptr(), argument.stride(0)
    return argument


def launch(name: str, vector: int, main: Tensor, *arguments: Any) -> None:
    """Run a kernel on torch's current stream. Each tensor argument is a matrix, or None."""
    stream = torch.cuda.current_stream(main.device).cuda_stream if main.is_cuda else 0
    target = (main.get_device(), stream, _TYPES[main.dtype], vector > 1)
    getattr(availability.cuda_kernels(), name)(target, *map(_describe, (main, *arguments)))
