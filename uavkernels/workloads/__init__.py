"""Each op on the shapes that the papers run it on. The benchmarks and the demo time these."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uavkernels import ops
from uavkernels.ops.depthwise import reference as depthwise_reference
from uavkernels.ops.dispatch import backend
from uavkernels.workloads import by_hand, published

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    op: str
    case: str
    draw: Callable[[int], list[Tensor]]  # Takes the batch size.
    run: Function
    published: Function
    by_hand: tuple[Function, ...] = ()  # Other plain PyTorch for the same result.
    has_layouts: bool = True
    positions: tuple[int, ...] = ()  # The inputs that stay in float32.

    def inputs(
        self,
        channels_last: bool = True,
        batch: int = 1,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            drawn = self.draw(batch)
        tensors = [
            tensor.to(device, torch.float32 if index in self.positions else dtype)
            for index, tensor in enumerate(drawn)
        ]
        if not (channels_last and self.has_layouts):
            return tensors
        return [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in tensors]

    def on(self, name: str) -> Function:
        return backend(name)(self.run)

    def exact(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.on("reference")(*(tensor.double() for tensor in inputs))


def _size(side: int, tenfold: bool) -> tuple[int, int]:
    return (side * 25 // 8, side * 16 // 5) if tenfold else (side, side)


def _depthwise(
    case: str,
    channels: int,
    side: int,
    branches: tuple[tuple[int, int, int], ...],
    identity: bool,
    tenfold: bool,
) -> Workload:
    count, dilations = len(branches), [dilation for *_, dilation in branches]
    shape = channels, *_size(side, tenfold)

    def draw(batch: int) -> list[Tensor]:
        weights = [torch.randn(channels, 1, h, w) / (h * w) ** 0.5 for h, w, _ in branches]
        biases = [torch.randn(channels) for _ in branches]
        return [torch.randn(batch, *shape), *weights, *biases]

    def call(op: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return op(x, parameters[:count], parameters[count:], dilations=dilations, identity=identity)

    return Workload(
        "multi_kernel_depthwise_conv2d",
        f"{case}, {channels}x{side}x{side}",
        draw,
        partial(call, ops.multi_kernel_depthwise_conv2d),
        partial(call, depthwise_reference.multi_kernel_depthwise_conv2d),
        (partial(call, by_hand.merged_convolution), partial(call, by_hand.merged_by_rfft2)),
    )


def _fft_attention(has_mask: bool, tenfold: bool) -> Workload:
    size = _size(80, tenfold)

    def draw(batch: int) -> list[Tensor]:
        x, value = torch.randn(2, batch, 96, *size)
        weight = torch.randn(batch, 96, *(size if has_mask else (1, 1)))
        return [x, weight, torch.randn(96), torch.randn(96), *[value] * has_mask]

    def run(*inputs: Tensor) -> Tensor:
        return ops.fft_channel_attention(*inputs[:4], value=inputs[4] if has_mask else None)

    case = f"{'full mask' if has_mask else 'per channel'}, 96x80x80"
    return Workload("fft_channel_attention", case, draw, run, published.fft_attention)


def _dfaf(tenfold: bool) -> Workload:
    size = _size(80, tenfold)

    def draw(batch: int) -> list[Tensor]:
        return [torch.randn(batch, channels, *size) for channels in (256, 4, 1) * 2]

    def run(*inputs: Tensor) -> Tensor:
        first = ops.deformable_grid_sample(*inputs[:3])
        return ops.deformable_grid_sample(*inputs[3:], add_to=first)

    def plain(*inputs: Tensor) -> Tensor:
        return published.gated_sample(*inputs[:3]) + published.gated_sample(*inputs[3:])

    case = "two gated, 256x80x80"
    return Workload("deformable_grid_sample", case, draw, run, plain, positions=(1, 4))


def _deformable_attention(tenfold: bool) -> Workload:
    shapes = [_size(side, tenfold) for side in (80, 40, 20)]

    def draw(batch: int) -> list[Tensor]:
        value = torch.randn(batch, sum(map(math.prod, shapes)), 8, 32)
        weights = torch.randn(batch, 300, 8, 12).softmax(-1)
        return [value, torch.rand(*weights.shape, 2), weights]

    def call(op: Function, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return op(value, shapes, locations, weights, [3, 6, 3])

    return Workload(
        "multi_scale_deformable_attention",
        "300 queries, points 3+6+3",
        draw,
        partial(call, ops.multi_scale_deformable_attention),
        partial(call, published.deformable_attention),
        has_layouts=False,
        positions=(1,),
    )


def _sliced_attention(width: int, heads: int, tenfold: bool) -> Workload:
    tokens = 4000 if tenfold else 400

    def draw(batch: int) -> list[Tensor]:
        shapes = [(3, 416, 416), (3, 416), (416, 416), (416,), (tokens, 416)]
        x = torch.randn(batch, tokens, width)
        return [x, *(torch.randn(shape) / width**0.5 for shape in shapes)]

    def run(
        x: Tensor, qkv: Tensor, qkv_bias: Tensor, out: Tensor, out_bias: Tensor, position: Tensor
    ) -> Tensor:
        return ops.sliced_attention(x, qkv, qkv_bias, out, out_bias, heads, position=position)

    return Workload(
        "sliced_attention",
        f"400 tokens, e={width}, {heads} heads",
        draw,
        run,
        partial(published.sliced_attention, published.attention, heads),
        (partial(published.sliced_attention, by_hand.fused_attention, heads),),
        has_layouts=False,
    )


_SMALL = (3, 3, 1), (5, 5, 1), (7, 7, 1)
_FIVE = (1, 1, 1), (1, 31, 1), (31, 1, 1), (31, 31, 1), (5, 5, 1)
_DILATED = (13, 13, 1), (5, 5, 1), (7, 7, 2), (3, 3, 3), (3, 3, 4), (3, 3, 5)


def headline_workloads(tenfold: bool = False) -> list[Workload]:
    """Return the demo's cases. With `tenfold`, they have ten times the pixels or tokens."""
    return [
        _depthwise("3+5+7", 384, 40, _SMALL, True, tenfold),
        _depthwise("five to 31x31", 96, 80, _FIVE, True, tenfold),
        _depthwise("dilated 13x13", 256, 80, _DILATED, False, tenfold),
        _fft_attention(True, tenfold),
        _dfaf(tenfold),
        _deformable_attention(tenfold),
        _sliced_attention(288, 32, tenfold),
    ]


def workloads(tenfold: bool = False) -> list[Workload]:
    """Return the demo's cases, and those that only the benchmarks time."""
    return [
        *headline_workloads(tenfold),
        _sliced_attention(352, 16, tenfold),
        _sliced_attention(256, 8, tenfold),
        _sliced_attention(416, 1, tenfold),
        _depthwise("lone 5x5", 32, 160, ((5, 5, 1),), False, tenfold),
        _fft_attention(False, tenfold),
    ]
