"""Confines a layer that looks at a whole map to windows, so that the map's size does not matter."""

from collections.abc import Callable

import torch
from torch import Tensor

from uavkernels.models.networks.config import WINDOW, DetectorConfig


def window_side(config: DetectorConfig, stride: int) -> int | None:
    """Return a window's side on the map of one stride, or None if layers see the whole map."""
    return WINDOW // stride if config.local else None


def in_windows(layer: Callable[[Tensor], Tensor], x: Tensor, side: int | None) -> Tensor:
    """Run a layer on each window of a map (B, C, H, W), and put its results together again.

    The last window of a row or column is moved back onto the map, because the layer has never seen
    padding. With no `side`, the layer gets the whole map.
    """
    if side is None:
        return layer(x)
    batch, channels, height, width = x.shape
    if x.requires_grad and not torch.compiler.is_compiling() and height % side == width % side == 0:
        return _in_whole_windows(layer, x, side)
    rows, row_places = _cover(height, side, x.device)
    columns, column_places = _cover(width, side, x.device)
    (down, high), (across, wide) = rows.shape, columns.shape

    sources = rows[:, None, :, None] * width + columns[None, :, None, :]
    windows = _pick(x.movedim(1, 3).flatten(1, 2), sources).reshape(-1, high, wide, channels)
    results = layer(windows.movedim(3, 1)).movedim(1, 3)

    window = row_places[:, None] // high * across + column_places // wide
    places = (window * high + row_places[:, None] % high) * wide + column_places % wide
    pixels = _pick(results.reshape(batch, down * across * high * wide, -1), places)
    return pixels.unflatten(1, (height, width)).movedim(3, 1)


def _in_whole_windows(layer: Callable[[Tensor], Tensor], x: Tensor, side: int) -> Tensor:
    """Do the same by reshaping, which spares training the indices and their slow gradient."""
    batch, channels, height, width = x.shape
    grid = x.movedim(1, 3).reshape(batch, height // side, side, width // side, side, channels)
    windows = grid.transpose(2, 3).reshape(-1, side, side, channels)
    results = layer(windows.movedim(3, 1)).movedim(1, 3)
    grid = results.reshape(batch, height // side, width // side, side, side, -1)
    return grid.transpose(2, 3).reshape(batch, height, width, -1).movedim(3, 1)


def _cover(length: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the positions (windows, side) that cover an axis, and where each is among them."""
    if length < side:  # Not min, which would leave a trace with free sides no fixed window.
        side = length
    count = (length + side - 1) // side
    starts = (torch.arange(count, device=device) * side).clamp(max=length - side)
    positions = torch.arange(length, device=device)
    places = torch.where(
        positions < (count - 1) * side, positions, positions + count * side - length
    )
    return starts[:, None] + torch.arange(side, device=device), places


def _pick(pixels: Tensor, places: Tensor) -> Tensor:
    """Return the pixels (B, N, C) at these places."""
    return pixels.gather(1, places.reshape(1, -1, 1).expand(pixels.shape[0], -1, pixels.shape[2]))
