"""Describes a call to the CUDA extension."""

from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.gpu import availability, script
from uavkernels.ops.torch_internals import current_stream_handle

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # As in csrc/cuda/kernels.h.


def launch(name: str, vector: int, main: Tensor, *others: Any) -> None:
    """Run a kernel on torch's current stream. Each tensor argument is a matrix, or None."""
    arguments, device, kind = (main, *others), main.get_device(), _TYPES[main.dtype]
    strides = [each.stride(0) if isinstance(each, Tensor) else None for each in arguments]

    def start(*values: Any) -> None:
        stream = current_stream_handle(device) if device >= 0 else 0
        described = [
            value if stride is None else (value.data_ptr(), stride)
            for value, stride in zip(values, strides, strict=True)
        ]
        getattr(availability.cuda_kernels(), name)((device, stream, kind, vector > 1), *described)

    script.submit(start, arguments)
