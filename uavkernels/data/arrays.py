"""Turns NumPy arrays and PyTorch tensors into images, without importing torch."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from uavkernels.data.images import to_rgb
from uavkernels.errors import InputError

_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # Half-precision arithmetic may take a tensor this far outside 0 to 1.


@runtime_checkable
class Tensor(Protocol):
    """Stands for `torch.Tensor`."""

    @property
    def ndim(self) -> int: ...
    def detach(self) -> Any: ...
    def is_floating_point(self) -> bool: ...


def to_image(pixels: np.ndarray | Tensor) -> Image.Image:
    """Return one picture's array or tensor as an RGB image. Deep grey ones are stretched."""
    array = pixels if isinstance(pixels, np.ndarray) else _from_tensor(pixels)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_colour = array.ndim == 3 and array.shape[2] in _CHANNELS and array.dtype == np.uint8
    if array.size == 0 or not (array.ndim == 2 or is_colour):
        raise InputError(
            "an array must be (H, W), uint8 (H, W, 3) or a batch (B, H, W, 3), and a tensor may "
            f"also be (3, H, W) or (B, 3, H, W); this picture is {array.dtype} {array.shape}"
        )
    return to_rgb(Image.fromarray(array if array.dtype == np.uint8 else array.astype(np.float32)))


def _from_tensor(tensor: Tensor) -> np.ndarray:
    """Follow PyTorch's customs: channels usually come first, and floats run from 0 to 1."""
    on_cpu = tensor.detach().cpu()
    array = (on_cpu.float() if tensor.is_floating_point() else on_cpu).numpy()
    if array.ndim != 3 or array.size == 0:
        return array
    if array.shape[0] in _CHANNELS:
        array = np.moveaxis(array, 0, 2)
    if not tensor.is_floating_point():
        return array
    low, high = array.min(), array.max()
    if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
        raise InputError(
            f"a float tensor must hold values from 0 to 1, not from {low:g} to {high:g}; "
            "give the picture as it was before it was normalised"
        )
    return (255 * array.clip(0, 1)).round().astype(np.uint8)
