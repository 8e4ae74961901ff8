"""Moves several arrays between the host and a device in one copy, as each copy has a fixed cost."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 8  # In bytes. It suits every type.


def upload(
    arrays: Sequence[np.ndarray | Sequence[np.ndarray]], device: torch.device
) -> list[Tensor]:
    """Return the arrays as tensors on a device. The host does not wait for a CUDA device.

    A list of arrays of one shape and type is stacked on the way, which saves a copy.
    """
    if device.type != "cuda":
        return [torch.from_numpy(np.asarray(array)).to(device) for array in arrays]
    stacks = [[array] if isinstance(array, np.ndarray) else array for array in arrays]
    sizes = [len(stack) * stack[0].nbytes for stack in stacks]
    starts = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()
    places = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    pinned = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
    staged = []
    for place, array, stack in zip(places, arrays, stacks, strict=True):
        own = pinned.numpy()[place].view(stack[0].dtype).reshape(len(stack), *stack[0].shape)
        np.stack(stack, out=own)
        staged.append(torch.from_numpy(own if stack is array else own[0, ...]))
    moved = pinned.to(device, non_blocking=True)
    return [
        moved[place].view(like.dtype).view(like.shape)
        for place, like in zip(places, staged, strict=True)
    ]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return the tensors as arrays of their common type. The host waits for the device once."""
    return _split(_join(tensors).cpu(), [tensor.shape for tensor in tensors])


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Begin a `download` from a CUDA device, and return a function that waits for its arrays.

    That does not wait for any work which the device is given in between.
    """
    joined, shapes = _join(tensors), [tensor.shape for tensor in tensors]
    pinned = torch.empty(joined.shape, dtype=joined.dtype, pin_memory=True)
    pinned.copy_(joined, non_blocking=True)
    copied = torch.cuda.current_stream(joined.device).record_event()

    def wait() -> list[np.ndarray]:
        copied.synchronize()
        return _split(pinned, shapes)

    return wait


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _split(joined: Tensor, shapes: Sequence[torch.Size]) -> list[np.ndarray]:
    parts = joined.split([shape.numel() for shape in shapes])
    return [part.numpy().reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
