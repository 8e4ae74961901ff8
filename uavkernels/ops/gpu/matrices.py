"""The one form in which the GPU kernels take a tensor: a matrix with contiguous rows.

Channels-last maps, slices of their channels and slices of tokens' features are such matrices
already. Anything else is copied, and so are rows that are less aligned than their width allows.
The sizes alone then decide which kernel is compiled, and a self-check can run that very one.
"""

import math

import torch
from torch import Tensor

from uavkernels.ops.buffers import as_type, empty_map

WIDEST_VECTOR = 8
# Kernels count rows and heads in 32 bits, with room for a tile's overhang, and elements in 64.
MOST_ROWS = 2**30


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def check_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise ValueError(
            f"the GPU kernels take at most 2**30 pixels or tokens, times heads, in one call, "
            f"not {count}; split the batch"
        )


def _matrix(tensor: Tensor, rows: int, dtype: torch.dtype | None) -> Tensor:
    check_rows(rows)
    matrix = as_type(tensor, dtype or tensor.dtype).reshape(rows, -1)
    width = matrix.shape[1]
    is_aligned = vector_width(width, matrix) == vector_width(width)
    if is_aligned and (matrix.stride(1) == 1 or width == 1):
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def pixel_matrix(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Reshape a map (B, C, H, W) to (B * H * W, C)."""
    return _matrix(tensor.permute(0, 2, 3, 1), tensor.numel() // tensor.shape[1], dtype)


def token_matrix(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Reshape tokens (B, N, ...) to (B * N, the rest)."""
    return _matrix(tensor, tensor.shape[0] * tensor.shape[1], dtype)


def as_map(matrix: Tensor, like: Tensor) -> Tensor:
    """Turn a new, dense pixel matrix into a map with the layout and type of `empty_map(like)`."""
    _, channels, height, width = like.shape
    strides = (height * width * channels, 1, width * channels, channels)
    result = matrix.as_strided(like.shape, strides)
    if like.stride(1) == 1 and like.dtype == matrix.dtype:
        return result
    return empty_map(like).copy_(result)


def alignment(channels: int) -> str:
    """Say whether the channels fill whole vectors, as a word for a route's name."""
    return "unaligned" if channels % WIDEST_VECTOR else "aligned"


def probe_channels(channels: int) -> int:
    """Return a small channel count for a self-check, which is aligned if `channels` is."""
    return 3 if channels % WIDEST_VECTOR else WIDEST_VECTOR


def vector_width(width: int, *matrices: Tensor | None) -> int:
    """Return how many elements, up to 8, can be loaded at once from every run of `width`."""
    common = math.gcd(WIDEST_VECTOR, width)
    for matrix in matrices:
        if matrix is not None:
            common = math.gcd(common, matrix.stride(0), matrix.data_ptr() // matrix.itemsize)
    return common


def wide_or_single(width: int, *matrices: Tensor | None) -> int:
    """Return `vector_width` for kernels that are compiled only for 8 elements and for 1."""
    return WIDEST_VECTOR if vector_width(width, *matrices) == WIDEST_VECTOR else 1
