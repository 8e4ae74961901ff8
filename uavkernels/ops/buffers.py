"""Allocates the kernels' outputs and describes tensors to C++."""

import torch
from torch import Tensor

from uavkernels.ops import extension

View = tuple[int, tuple[int, ...], tuple[int, ...]] | None


def view(tensor: Tensor | None) -> View:
    """Describe a 4-D float32 tensor to C++. The caller must keep the tensor alive."""
    return None if tensor is None else (tensor.data_ptr(), tensor.shape, tensor.stride())


def vector_view(vector: Tensor) -> View:
    """Describe a (C,) float32 tensor to C++, as if it had shape (1, C, 1, 1)."""
    return vector.data_ptr(), (1, vector.shape[0], 1, 1), (0, vector.stride(0), 0, 0)


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # A no-op `to` costs microseconds.


def in_types_of(gradients: list[Tensor], *inputs: Tensor | None) -> list[Tensor]:
    """Convert each gradient to its input's type. Absent inputs come last, and have none."""
    pairs = zip(gradients, inputs, strict=False)
    return [as_type(gradient, like.dtype) for gradient, like in pairs if like is not None]


def as_float32(tensor: Tensor) -> Tensor:
    return as_type(tensor, torch.float32)


def as_rows(tensor: Tensor) -> Tensor:
    """Return the tensor as float32 (B, tokens, heads, rest), with a last stride of 1."""
    tensor = as_float32(tensor).flatten(3)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def empty_map(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a dense map, channels-last if `like` is. Fakes use it too, so strides agree."""
    layout = torch.channels_last if like.stride(1) == 1 else torch.contiguous_format
    return torch.empty_like(like, dtype=dtype, memory_format=layout)


def empty_channels_last(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.channels_last)


def channels_last(tensor: Tensor) -> Tensor:
    """Return the map in float32 with contiguous channels, and copy it only if need be."""
    tensor = as_float32(tensor)
    if tensor.stride(1) == 1 or tensor.shape[1] == 1:
        return tensor
    return relayout(tensor, empty_channels_last(tensor))


def relayout(source: Tensor, destination: Tensor) -> Tensor:
    """Copy a float32 map into another layout, and return the destination."""
    extension.kernels.relayout(view(source), view(destination), torch.get_num_threads())
    return destination
