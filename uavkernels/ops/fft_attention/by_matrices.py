"""The formula with its transforms as real matrix products, for runtimes that have no FFT."""

import numpy as np
import torch
from torch import Tensor


def _cosines_and_sines(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unitary DFT's two parts, which stay in range if a runtime goes to float16."""
    angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size))
    cosines, sines = (torch.tensor(f(angles) / size**0.5).to(like) for f in (np.cos, np.sin))
    return cosines, sines


def fft_channel_attention(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None
) -> Tensor:
    value = x if value is None else value
    if weight.shape[2:] == (1, 1):
        return alpha[:, None, None] * (weight * value).abs() + beta[:, None, None] * x
    (cos_h, sin_h), (cos_w, sin_w) = (_cosines_and_sines(int(size), x) for size in x.shape[2:])

    def down_the_columns(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
        return cos_h @ real + sin_h @ imaginary, cos_h @ imaginary - sin_h @ real

    real, imaginary = down_the_columns(value @ cos_w, value @ -sin_w)
    # The inverse transform is the forward one with the two parts swapped, which a modulus ignores.
    real, imaginary = down_the_columns(weight * imaginary, weight * real)
    real, imaginary = real @ cos_w + imaginary @ sin_w, imaginary @ cos_w - real @ sin_w
    filtered = (real * real + imaginary * imaginary).sqrt()
    return alpha[:, None, None] * filtered + beta[:, None, None] * x
