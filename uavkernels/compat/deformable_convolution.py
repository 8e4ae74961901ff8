"""`torchvision.ops.deform_conv2d`, as our sampling kernel and matrix products."""

import math
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uavkernels import ops
from uavkernels.compat.places import as_location, exact_side, is_within, suits_cpu_kernel
from uavkernels.ops import checks, dispatch
from uavkernels.ops.buffers import as_type
from uavkernels.ops.torch_internals import any_requires_grad, is_transformed

HAS_TORCHVISION = find_spec("torchvision") is not None

# The sizes from which we beat torchvision. A sample is one channel at one tap of one output pixel.
LEAST_CHANNELS_IN_A_GROUP = 8
LEAST_SAMPLES_IN_A_ROW = 2**15  # For each row of the kernel.

IMAGES_AT_ONCE = 8

Pair = tuple[int, int]


class _Window(NamedTuple):
    """How the kernel moves over the map. Each field is (along the height, along the width)."""

    stride: Pair
    padding: Pair
    dilation: Pair


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Pair = (1, 1),
    padding: int | Pair = (0, 0),
    dilation: int | Pair = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve a map at shifted taps, as `torchvision.ops.deform_conv2d` does.

    Our kernel runs float32 calls on a CPU that are not tiny. Every other call runs torchvision's
    function, if that is installed.

    Args:
        input: The map, of shape (B, C, H, W).
        offset: The shifts, of shape (B, 2 * G * kh * kw, h, w). They are (dy, dx) in pixels, for
            each tap of each of G equal groups of channels.
        weight: The kernel, of shape (O, C / groups, kh, kw).
        bias: The bias, of shape (O,).
        stride: The distance between the windows' centres, as one number or (along H, along W).
        padding: The number of zeros on each side, likewise.
        dilation: The distance between the taps, likewise.
        mask: A factor for each tap, of shape (B, G * kh * kw, h, w). By default it is 1.

    Returns:
        A contiguous map of shape (B, O, h, w).
    """
    if HAS_TORCHVISION and not _is_faster_here(input, offset, weight, bias, mask):
        import torchvision  # It is slow to import, and the ops do without it.

        return torchvision.ops.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask
        )
    window = _Window(_pair(stride), _pair(padding), _pair(dilation))
    try:
        _check_arguments(input, offset, weight, bias, mask, window)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None  # That is the kind which torchvision raises.
    if mask is None:
        mask = offset.new_ones(()).expand(len(offset), offset.shape[1] // 2, *offset.shape[2:])
    parts = zip(*(tensor.split(IMAGES_AT_ONCE) for tensor in (input, offset, mask)), strict=True)
    # Like torchvision, we compute in the map's type under autocast too.
    device = input.device.type
    with (
        torch.autocast(device, enabled=False) if checks.autocast_enabled(device) else nullcontext()
    ):
        outs = [_convolve(x, shifts, factors, weight, window) for x, shifts, factors in parts]
    out = torch.cat(outs).contiguous()
    return out if bias is None else out.add_(bias.reshape(-1, 1, 1))


def _is_faster_here(
    x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
) -> bool:
    optional = [tensor for tensor in (bias, mask) if tensor is not None]
    if not suits_cpu_kernel(x, offset, weight, *optional):
        return False
    if not x.dim() == offset.dim() == weight.dim() == 4:
        return False
    (batch, channels, _, _), (rows, columns) = x.shape, weight.shape[2:]
    return (
        2 * rows * columns * channels >= LEAST_CHANNELS_IN_A_GROUP * offset.shape[1]
        and batch * channels * columns * math.prod(offset.shape[2:]) >= LEAST_SAMPLES_IN_A_ROW
        # Our kernel would read a NaN as a place outside the map, and torchvision passes it on.
        and all(is_within(tensor, 2**30) for tensor in (offset, mask) if tensor is not None)
    )


def _convolve(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, window: _Window) -> Tensor:
    """Add up the kernel's rows, so that only one row's samples are in memory at a time."""
    (batch, channels, _, _), (height, width) = x.shape, offset.shape[2:]
    outputs, group_width, rows, columns = weight.shape
    groups, offset_groups = channels // group_width, mask.shape[1] // (rows * columns)
    # With these zeros beyond the map, whole offsets read their pixels exactly, as torchvision's do.
    below, beside = (exact_side(side) - side for side in x.shape[2:])
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, beside, 0, below))
    pixels = padded.contiguous().unflatten(3, (offset_groups, -1))
    taps = offset_groups, rows, columns
    locations = _locations(offset.unflatten(1, (*taps, 2)), pixels.shape[1:3], window)
    factors = mask.unflatten(1, taps).permute(2, 0, 4, 5, 3, 1)
    kernels = weight.unflatten(0, (groups, -1)).movedim(3, 0)

    total = x.new_zeros(groups, batch * height * width, outputs // groups)
    for row in zip(locations, factors, kernels, strict=True):
        total += _run_without_keeping_samples(pixels, *row)
    return total.unflatten(1, (batch, height, width)).permute(1, 0, 4, 2, 3).flatten(1, 2)


def _locations(shifts: Tensor, sides: torch.Size, window: _Window) -> Tensor:
    """Convert shifts (B, G, kh, kw, 2, h, w) to the op's locations (kh, B, h, w, kw, G, 2)."""
    _, _, rows, columns, _, height, width = shifts.shape
    shift_y, shift_x = as_type(shifts, torch.promote_types(shifts.dtype, torch.float32)).unbind(4)

    def unshifted(axis: int, taps: int, outputs: int) -> Tensor:
        """Return the pixel that each tap of each output reads along an axis, (taps, outputs)."""
        in_window = torch.arange(taps, device=shifts.device) * window.dilation[axis]
        starts = torch.arange(outputs, device=shifts.device) * window.stride[axis]
        return (in_window[:, None] + starts - window.padding[axis]).to(shift_x.dtype)

    y = as_location(shift_y + unshifted(0, rows, height)[:, None, :, None], sides[0])
    x = as_location(shift_x + unshifted(1, columns, width)[:, None], sides[1])
    return torch.stack([x, y], dim=4).permute(2, 0, 5, 6, 3, 1, 4).contiguous()


def _run_without_keeping_samples(pixels: Tensor, *row: Tensor) -> Tensor:
    """Run `_convolve_row` so that the backward pass samples again, as torchvision's does."""
    is_tracked = torch.is_grad_enabled() and any_requires_grad(pixels, *row)
    if not is_tracked or torch.compiler.is_compiling() or is_transformed():
        return _convolve_row(pixels, *row)
    # The second run must take the back end of the first, whichever block it then runs in.
    name = dispatch.select(pixels, ()) if pixels.is_cpu else dispatch.requested()
    function = _convolve_row if name is None else dispatch.backend(name)(_convolve_row)
    return checkpoint(function, pixels, *row, use_reentrant=False, preserve_rng_state=False)


def _convolve_row(pixels: Tensor, locations: Tensor, factors: Tensor, kernel: Tensor) -> Tensor:
    """Apply one row of the kernel.

    Args:
        pixels: The map, of shape (B, H, W, G, C / G).
        locations: Where each tap reads, of shape (B, h, w, kw, G, 2).
        factors: Each tap's mask, of shape (B, h, w, kw, G).
        kernel: The row's weights, of shape (groups, O / groups, C / groups, kw).

    Returns:
        The row's part of the result, of shape (groups, B * h * w, O / groups).
    """
    groups, _, group_width, columns = kernel.shape
    # Each tap of each output pixel is a query with one point, and each offset group is a head.
    samples = ops.multi_scale_deformable_attention(
        pixels.flatten(1, 2),
        [pixels.shape[1:3]],
        locations.flatten(1, 3)[:, :, :, None],
        factors.flatten(1, 3)[:, :, :, None],
        [1],
    )
    by_group = samples.view(-1, columns, groups, group_width).movedim(2, 0)
    return by_group.flatten(2) @ as_type(kernel, samples.dtype).mT.flatten(2).mT


def _pair(setting: Any) -> Pair:
    first, second = (setting, setting) if isinstance(setting, int) else setting
    return first, second


def _check_arguments(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: _Window,
) -> None:
    checks.check_tensor("input", x, ("B", "C", "H", "W"))
    checks.check_companion("weight", weight, ("O", "C / groups", "kh", "kw"), "input", x)
    (batch, channels, *sides), (outputs, group_width, *kernel) = x.shape, weight.shape
    if weight.numel() == 0 or channels % group_width or outputs % max(channels // group_width, 1):
        raise ValueError(
            f"weight {tuple(weight.shape)} does not split the input's {channels} channels and its "
            "own outputs into the same number of equal groups"
        )
    out_sides = []
    for side, taps, stride, padding, dilation in zip(sides, kernel, *window, strict=True):
        checks.check_count("stride", stride)
        checks.check_count("padding", padding, least=0)
        checks.check_count("dilation", dilation)
        out_sides.append((side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1)
    if min(*out_sides, channels) < 1:
        raise ValueError(f"input {tuple(x.shape)} is too small for this kernel and padding")
    checks.check_companion("offset", offset, (batch, "2 * G * kh * kw", *out_sides), "input", x)
    offset_groups, rest = divmod(offset.shape[1], 2 * math.prod(kernel))
    if rest or offset_groups == 0 or channels % offset_groups:
        raise ValueError(
            f"offset must have {2 * math.prod(kernel)} * G channels, where G divides the input's "
            f"{channels} channels, but has {offset.shape[1]}"
        )
    if mask is not None:
        checks.check_companion("mask", mask, (batch, offset.shape[1] // 2, *out_sides), "input", x)
    if bias is not None:
        checks.check_companion("bias", bias, None, "input", x)
        if bias.numel() != outputs:
            raise ValueError(f"bias must have {outputs} elements, not {bias.numel()}")
