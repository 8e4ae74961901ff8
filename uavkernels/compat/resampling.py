"""`torch.nn.functional.grid_sample`, on our sampling kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.compat import sampling
from uavkernels.compat.sampling import PADDING_MODES, Units, is_within, suits_cpu_kernel
from uavkernels.ops import checks

# In a smaller output, torch is done before our call has begun.
LEAST_ELEMENTS = 2**15


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample a map at the places in a grid, as `torch.nn.functional.grid_sample` does.

    Our kernel runs bilinear float32 calls on a CPU that are not tiny. Every other call runs torch's
    function.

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
        if is_bilinear and isinstance(align_corners, bool) and _are_map_and_grid(input, grid):
            is_tracked = torch.is_grad_enabled() and (input.requires_grad or grid.requires_grad)
            if input.shape[1] * grid.numel() // 2 >= LEAST_ELEMENTS:
                options = PADDING_MODES.index(padding_mode), align_corners
                return (_GridSample.apply if is_tracked else _sample)(input, grid, *options)
            if is_tracked:
                grid = _without_lost_places(grid, padding_mode)
    return F.grid_sample(input, grid, mode, padding_mode, align_corners)


def _as_autocast_would(tensor: Any) -> Any:
    """Widen half precision where torch's autocast on a CPU does so for `grid_sample`."""
    is_half = isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)
    return (
        tensor.float() if is_half and tensor.is_cpu and checks.autocast_enabled("cpu") else tensor
    )


def _are_map_and_grid(x: Tensor, grid: Tensor) -> bool:
    if not (suits_cpu_kernel(x, grid) and x.dim() == grid.dim() == 4):
        return False
    return (grid.shape[0], grid.shape[3]) == (x.shape[0], 2)


def _without_lost_places(grid: Tensor, padding: str) -> Tensor:
    """Put -1 where torch's forward pass reads -1, but its backward pass crashes (torch 2.14)."""
    if padding == "zeros" or is_within(grid, torch.inf):
        return grid
    return grid.masked_fill(grid.isnan() if padding == "border" else ~grid.isfinite(), -1)


def _units(aligned: bool) -> Units:
    return Units.CENTRE_TO_CENTRE if aligned else Units.EDGE_TO_EDGE


def _sample(x: Tensor, grid: Tensor, padding: int, aligned: bool) -> Tensor:
    return sampling.sample(x, grid.permute(0, 3, 1, 2), None, _units(aligned), padding)


class _GridSample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, padding: int, aligned: bool) -> Tensor:
        ctx.save_for_backward(x, grid)
        ctx.padding, ctx.aligned = padding, aligned
        return _sample(x, grid, padding, aligned)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, grid), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
        if not suits_cpu_kernel(grad) or torch.is_grad_enabled():  # As for a second derivative.
            grid = _without_lost_places(grid, PADDING_MODES[ctx.padding])
            options = 0, ctx.padding, ctx.aligned, wanted
            return *torch.ops.aten.grid_sampler_2d_backward(grad, x, grid, *options), None, None
        grad_x, grad_places, _ = sampling.differentiate(
            grad, x, grid.permute(0, 3, 1, 2), None, _units(ctx.aligned), ctx.padding, wanted[0]
        )
        return grad_x, grad_places.permute(0, 2, 3, 1), None, None
