"""How float32 matrices are multiplied on tensor cores."""

import torch

from uavkernels.ops.gpu.availability import triton_interprets


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolutions_allow_tf32() -> bool:
    """Return whether cuDNN's float32 convolutions are TF32, as they are by default."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def dot_precision(dtype: torch.dtype) -> str:
    """Return `tl.dot`'s precision. Three TF32 products of split operands hold 22 bits."""
    return "tf32x3" if dtype == torch.float32 and not allows_tf32() else "tf32"


def full_dot_precision(dtype: torch.dtype) -> str:
    """Return one that holds all 24 bits, for results whose error an exponential will magnify."""
    if dot_precision(dtype) == "tf32":
        return "tf32"
    return "ieee" if triton_interprets() else "bf16x6"  # Six products, at twice TF32's rate.
