"""`torch.nn.functional.grid_sample`, with its backward pass on our sampling kernel."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.compat.places import as_location, is_within, suits_cpu_kernel
from uavkernels.ops import checks
from uavkernels.ops.buffers import channels_last, relayout

PADDING_MODES = ("zeros", "border", "reflection")  # In the order of torch's numbers for them.

# The sizes from which our backward pass beats torch's.
LEAST_CHANNELS = 24
LEAST_ELEMENTS = 2**18
MOST_PIXELS_FOR_A_SAMPLE = 2  # We copy the whole map, and torch reads only what it samples.

# Beyond that, and at NaN, the gradients depend on the details of torch's arithmetic.
FARTHEST_PLACE = 1e3

# We copy about that much of an image at a time, in whole steps of channels.
ELEMENTS_AT_ONCE = 2**20
CHANNEL_STEP = 32


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample a map at the places in a grid, as `torch.nn.functional.grid_sample` does.

    The result is always torch's. Our kernel computes the gradients of bilinear sampling on a CPU,
    if the map needs one and is large, float32 and has many channels.

    Args:
        input: The map, of shape (B, C, H, W), or a volume (B, C, D, H, W).
        grid: The places, of shape (B, h, w, 2), or (B, d, h, w, 3) for a volume. Each is (x, y),
            from (-1, -1) at the map's top left to (1, 1) at its bottom right.
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside the map: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer pixels, and not their outer
            edges. None means False.

    Returns:
        The samples, as a contiguous tensor of shape (B, C, h, w) or (B, C, d, h, w).
    """
    if align_corners is None:
        align_corners = False
    if not torch.jit.is_scripting():
        input, grid = _as_autocast_would(input), _as_autocast_would(grid)
        is_bilinear = mode == "bilinear" and padding_mode in PADDING_MODES
        if is_bilinear and isinstance(align_corners, bool) and _is_tracked_map(input, grid):
            grid = _without_lost_places(grid, padding_mode)
            if _is_faster_here(input, grid):
                return _GridSample.apply(input, grid, padding_mode, align_corners)
    return F.grid_sample(input, grid, mode, padding_mode, align_corners)


def _as_autocast_would(tensor: Any) -> Any:
    """Widen half precision where torch's autocast on a CPU does so for `grid_sample`."""
    is_half = isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)
    return (
        tensor.float() if is_half and tensor.is_cpu and checks.autocast_enabled("cpu") else tensor
    )


def _is_tracked_map(x: Tensor, grid: Tensor) -> bool:
    if not (suits_cpu_kernel(x, grid) and x.dim() == grid.dim() == 4):
        return False
    return torch.is_grad_enabled() and (x.requires_grad or grid.requires_grad)


def _without_lost_places(grid: Tensor, padding: str) -> Tensor:
    """Put -1 where torch's forward pass reads -1, but its backward pass crashes (torch 2.14)."""
    if padding == "zeros" or is_within(grid, torch.inf):
        return grid
    return grid.masked_fill(grid.isnan() if padding == "border" else ~grid.isfinite(), -1)


def _is_faster_here(x: Tensor, grid: Tensor) -> bool:
    (batch, channels, height, width), samples = x.shape, grid.shape[1] * grid.shape[2]
    return (
        x.requires_grad  # Only that gradient is slow in torch.
        and (grid.shape[0], grid.shape[3]) == (batch, 2)
        and channels >= LEAST_CHANNELS
        and batch * channels * samples >= LEAST_ELEMENTS
        and height * width <= MOST_PIXELS_FOR_A_SAMPLE * samples
        and is_within(grid, FARTHEST_PLACE)
    )


class _GridSample(torch.autograd.Function):
    """Runs torch's forward pass, which is as fast as ours with its changes of layout.

    Our backward kernel works on channels-last copies. It gets a few channels at a time, as whole
    copies would take several times torch's memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, padding: str, aligned: bool) -> Tensor:
        ctx.save_for_backward(x, grid)
        ctx.padding, ctx.aligned = padding, aligned
        return F.grid_sample(x, grid, "bilinear", padding, aligned)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, grid = ctx.saved_tensors
        if not suits_cpu_kernel(grad) or torch.is_grad_enabled():  # As for a second derivative.
            options = 0, PADDING_MODES.index(ctx.padding), ctx.aligned, ctx.needs_input_grad[:2]
            return *torch.ops.aten.grid_sampler_2d_backward(grad, x, grid, *options), None, None
        grad_x, grad_grid = x.new_empty(x.shape), grid.new_zeros(grid.shape)
        for images in _groups_of_images(x):
            locations, slopes = _locations(grid[images], x.shape, ctx.padding, ctx.aligned)
            weights = locations.new_ones(1).expand(locations.shape[:4])
            for channels in _groups_of_channels(x):
                by_value, by_location, _ = _differentiate(
                    "cpu",
                    _as_value(grad[images, channels]).flatten(2),
                    _as_value(x[images, channels]),
                    locations,
                    weights,
                    [*x.shape[2:], 1],
                )
                grad_grid[images].view(by_location.shape).add_(by_location)
                as_maps = by_value.view(len(by_value), *x.shape[2:], -1).permute(0, 3, 1, 2)
                relayout(as_maps, grad_x[images, channels])
                del by_value, as_maps  # Before the next copies are made.
            for axis, slope in enumerate(slopes):
                grad_grid[images, :, :, axis].mul_(slope)
        return grad_x, grad_grid, None, None


_differentiate = torch.ops.uavkernels.multi_scale_deformable_attention_backward.default


def _groups_of_images(x: Tensor) -> Iterator[slice]:
    """Give each thread an image of its own, and more if the images are small."""
    step = max(torch.get_num_threads(), ELEMENTS_AT_ONCE // x[0].numel())
    return (slice(first, first + step) for first in range(0, len(x), step))


def _groups_of_channels(x: Tensor) -> Iterator[slice]:
    step = CHANNEL_STEP * max(1, ELEMENTS_AT_ONCE // (CHANNEL_STEP * x[0, 0].numel()))
    return (slice(first, first + step) for first in range(0, x.shape[1], step))


def _as_value(maps: Tensor) -> Tensor:
    """Convert maps (B, C, H, W) to the op's value with one head, (B, H * W, 1, C)."""
    return channels_last(maps).flatten(2).mT[:, :, None]


def _locations(
    grid: Tensor, shape: torch.Size, padding: str, aligned: bool
) -> tuple[Tensor, list[Tensor | float]]:
    """Return the op's locations (B, h * w, 1, 1, 2), and each axis's derivative by the grid."""
    locations, slopes = [], []
    for places, size in zip(grid.unbind(3), (shape[3], shape[2]), strict=True):
        pixels, slope = _in_pixels(places, size, padding, aligned)
        locations.append(as_location(pixels, size))
        slopes.append(slope / size)
    return torch.stack(locations, dim=-1).view(len(grid), -1, 1, 1, 2), slopes


def _in_pixels(
    places: Tensor, size: int, padding: str, aligned: bool
) -> tuple[Tensor, Tensor | float]:
    """Return one axis's places in pixels, and their derivative by the grid.

    The steps round as torch's do, so that a place beside a whole pixel lands in the same cell.
    """
    start, span = (0.0, size - 1) if aligned else (-0.5, size)
    slope: Tensor | float = span / 2
    pixels = torch.add(places.new_full((), start), places + 1, alpha=span / 2)
    if padding == "reflection" and span > 0:
        distance = pixels - start
        within_period = distance.abs().fmod_(2 * span)
        mirrored = 2 * span - within_period
        is_reversed = (within_period > mirrored) ^ (distance < 0)
        pixels = torch.minimum(within_period, mirrored).add_(start)
        slope = slope * (1 - 2 * is_reversed.to(places.dtype))
    if padding != "zeros":
        slope = slope * ((pixels > 0) & (pixels < size - 1)).to(places.dtype)
        pixels = pixels.clamp_(0, size - 1)
    return pixels, slope
