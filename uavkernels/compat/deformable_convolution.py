"""`torchvision.ops.deform_conv2d`, as our sampling kernel and matrix products."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uavkernels.compat import sampling
from uavkernels.compat.sampling import Units, is_within, suits_cpu_kernel
from uavkernels.ops import checks
from uavkernels.ops.buffers import as_type
from uavkernels.ops.formula import empty_result, run_reference, sample_bilinear
from uavkernels.ops.gradient_layout import guard_map

HAS_TORCHVISION = find_spec("torchvision") is not None

# A sample is one channel at one tap of one output pixel. With fewer, torchvision is faster.
LEAST_SAMPLES = 2**15
# Images are convolved together while their samples number no more than that.
SAMPLES_AT_ONCE = 2**21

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

    Our kernels run float32 calls on a CPU that are not tiny. Every other call runs torchvision's
    function, or without torchvision the formula in plain PyTorch.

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
    given = [tensor for tensor in (input, offset, weight, bias, mask) if tensor is not None]
    suits_kernel = suits_cpu_kernel(*given)
    if HAS_TORCHVISION and not (suits_kernel and _is_faster_here(input, offset, weight, mask)):
        import torchvision  # It is slow to import, and the ops do without it.

        return torchvision.ops.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask
        )
    window = _Window(_pair(stride), _pair(padding), _pair(dilation))
    try:
        _check_arguments(input, offset, weight, bias, mask, window)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None  # That is the kind which torchvision raises.
    shape = len(input), len(weight), *offset.shape[2:]
    if len(input) == 0:
        return empty_result(shape, *given)

    places = _places(guard_map(offset), weight.shape[2:], window)
    gates = None if mask is None else guard_map(mask).reshape(places[:, :, :1].shape)
    kernels = weight.reshape(input.shape[1] // weight.shape[1], -1, weight[0].numel())
    if suits_kernel:
        out = _Convolution.apply(input, places, gates, kernels)
    else:
        out = run_reference(_formula, input, places, gates, kernels)
    return out.view(shape) if bias is None else out.view(shape) + bias.reshape(-1, 1, 1)


def _is_faster_here(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None) -> bool:
    if not x.dim() == offset.dim() == weight.dim() == 4:
        return False
    samples = math.prod([*x.shape[:2], *weight.shape[2:], *offset.shape[2:]])
    # Our kernel would read a NaN as a place outside the map, and torchvision passes it on.
    return samples >= LEAST_SAMPLES and all(
        is_within(tensor, 2**30) for tensor in (offset, mask) if tensor is not None
    )


def _places(offset: Tensor, kernel: torch.Size, window: _Window) -> Tensor:
    """Return the (x, y) in pixels that each tap reads, of shape (B, G, 2, kh * kw, h * w)."""
    shifts = as_type(offset, torch.promote_types(offset.dtype, torch.float32))
    shift_y, shift_x = shifts.unflatten(1, (-1, *kernel, 2)).unbind(4)

    def unshifted(axis: int) -> Tensor:
        """Return the pixel that each tap of each output reads along an axis, (taps, outputs)."""
        in_window = torch.arange(kernel[axis], device=shifts.device) * window.dilation[axis]
        starts = torch.arange(offset.shape[2 + axis], device=shifts.device) * window.stride[axis]
        return (in_window[:, None] + starts - window.padding[axis]).to(shifts.dtype)

    x, y = shift_x + unshifted(1)[:, None], shift_y + unshifted(0)[:, None, :, None]
    return torch.stack([x, y], dim=2).flatten(3, 4).flatten(4)


def _formula(x: Tensor, places: Tensor, gates: Tensor | None, kernels: Tensor) -> Tensor:
    """Convolve in plain PyTorch.

    Args:
        x: The map, of shape (B, C, H, W).
        places: What `_places` returns.
        gates: The mask, of shape (B, G, 1, kh * kw, h * w).
        kernels: The weight, of shape (groups, O / groups, C / groups * kh * kw).

    Returns:
        The result without a bias, of shape (B, groups, O / groups, h * w).
    """
    maps, at, factors = _by_offset_group(guard_map(x), places, gates)
    samples = sample_bilinear(maps, *at.unbind(1))
    return kernels @ _as_columns(samples if factors is None else samples * factors, kernels)


def _by_offset_group(
    x: Tensor, places: Tensor, gates: Tensor | None, images: slice = slice(None)
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each offset group of these images as an image of its own, with places and gates."""
    at = places[images].flatten(0, 1)
    factors = None if gates is None else gates[images].flatten(0, 1)
    return x[images].reshape(len(at), -1, *x.shape[2:]), at, factors


def _as_columns(samples: Tensor, kernels: Tensor) -> Tensor:
    """Arrange samples (B * G, C / G, kh * kw, h * w) as the matrices that the kernels multiply."""
    return samples.reshape(-1, kernels.shape[0], kernels.shape[2], samples.shape[3])


def _in_turns(x: Tensor, places: Tensor) -> list[slice]:
    """Return the images to convolve at a time."""
    step = max(1, SAMPLES_AT_ONCE // (x.shape[1] * places.shape[3:].numel()))
    return [slice(first, first + step) for first in range(0, len(x), step)]


class _Convolution(torch.autograd.Function):
    """Runs `_formula` on our kernels. Like torchvision's, the backward pass samples again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, places: Tensor, gates: Tensor | None, kernels: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, places, gates, kernels)
        outs = []
        for images in _in_turns(x, places):
            samples = sampling.sample(*_by_offset_group(x, places, gates, images), Units.PIXELS, 0)
            outs.append(sampling.multiply(kernels, _as_columns(samples, kernels)))
        return _joined(outs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("deform_conv2d has no second derivative")
        (x, places, gates, kernels), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad_kernels, by_turn = torch.zeros_like(kernels), []
        for images in _in_turns(x, places):
            inputs = *_by_offset_group(x, places, gates, images), Units.PIXELS, 0
            samples = sampling.sample(*inputs)
            if wanted[3]:
                for image_grad, columns in zip(
                    grad[images], _as_columns(samples, kernels), strict=True
                ):
                    grad_kernels.baddbmm_(image_grad, columns.mT)
            shape = samples.shape
            del samples  # Its gradient is as large.
            grad_samples = sampling.multiply(kernels.mT, grad[images]).view(shape)
            by_turn.append(sampling.differentiate(grad_samples, *inputs, wanted[0]))
        grads = (
            None if parts[0] is None else _joined(parts).reshape(like.shape)
            for parts, like in zip(zip(*by_turn, strict=True), (x, places, gates), strict=True)
        )
        return *grads, grad_kernels


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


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
