"""How float32 matrices are multiplied on tensor cores."""

import torch


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolutions_allow_tf32() -> bool:
    """Return whether cuDNN's float32 convolutions are TF32, as they are by default."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def dot_precision(dtype: torch.dtype) -> str:
    """Return `tl.dot`'s precision. Three TF32 products of split operands equal float32's."""
    return "tf32x3" if dtype == torch.float32 and not allows_tf32() else "tf32"
