"""Moves several arrays between the host and a device in one copy, as each copy has a fixed cost."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 8  # In bytes. It suits every type.


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return the arrays as tensors on a device. The host does not wait for a CUDA device."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    starts = np.cumsum(
        [0, *(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)]
    ).tolist()
    places = [slice(start, start + a.nbytes) for start, a in zip(starts, arrays, strict=False)]
    pinned = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
    for place, array in zip(places, arrays, strict=True):
        pinned.numpy()[place].view(array.dtype)[:] = array.ravel()
    moved = pinned.to(device, non_blocking=True)
    return [
        moved[place].view(tensor.dtype).view(tensor.shape)
        for place, tensor in zip(places, tensors, strict=True)
    ]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return the tensors as arrays of their common type. The host waits for the device once."""
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.numpy().reshape(like.shape) for part, like in zip(parts, tensors, strict=True)]
