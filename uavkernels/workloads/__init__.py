"""Each op on the shapes that the papers run it on. The benchmarks and the demo time these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uavkernels import ops
from uavkernels.ops.depthwise import reference as depthwise_reference
from uavkernels.ops.dispatch import backend
from uavkernels.workloads import published

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    op: str
    case: str
    draw: Callable[[int], list[Tensor]]  # Takes the batch size.
    run: Function
    published: Function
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


def _depthwise(
    case: str, channels: int, side: int, branches: list[tuple[int, int, int]], identity: bool
) -> Workload:
    count, dilations = len(branches), [dilation for *_, dilation in branches]

    def draw(batch: int) -> list[Tensor]:
        weights = [torch.randn(channels, 1, h, w) / (h * w) ** 0.5 for h, w, _ in branches]
        biases = [torch.randn(channels) for _ in branches]
        return [torch.randn(batch, channels, side, side), *weights, *biases]

    def call(op: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return op(x, parameters[:count], parameters[count:], dilations=dilations, identity=identity)

    return Workload(
        "multi_kernel_depthwise_conv2d",
        f"{case}, {channels}x{side}x{side}",
        draw,
        partial(call, ops.multi_kernel_depthwise_conv2d),
        partial(call, depthwise_reference.multi_kernel_depthwise_conv2d),
    )


def _fft_attention(case: str, weight_side: int, with_value: bool) -> Workload:
    def draw(batch: int) -> list[Tensor]:
        maps = [torch.randn(batch, 96, side, side) for side in (80, weight_side, 80)]
        return [*maps[:2], torch.randn(96), torch.randn(96), *(maps[2:] if with_value else [])]

    def run(*inputs: Tensor) -> Tensor:
        return ops.fft_channel_attention(*inputs[:4], value=inputs[4] if with_value else None)

    return Workload(
        "fft_channel_attention", f"{case}, 96x80x80", draw, run, published.fft_attention
    )


def _dfaf() -> Workload:
    def draw(batch: int) -> list[Tensor]:
        return [torch.randn(batch, channels, 80, 80) for channels in (256, 4, 1) * 2]

    def run(*inputs: Tensor) -> Tensor:
        first = ops.deformable_grid_sample(*inputs[:3])
        return ops.deformable_grid_sample(*inputs[3:], add_to=first)

    def plain(*inputs: Tensor) -> Tensor:
        return published.gated_sample(*inputs[:3]) + published.gated_sample(*inputs[3:])

    case = "two gated, 256x80x80"
    return Workload("deformable_grid_sample", case, draw, run, plain, positions=(1, 4))


def _deformable_attention(points: list[int]) -> Workload:
    def draw(batch: int) -> list[Tensor]:
        weights = torch.randn(batch, 300, 8, sum(points)).softmax(-1)
        return [torch.randn(batch, 8400, 8, 32), torch.rand(*weights.shape, 2), weights]

    def call(op: Function, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return op(value, [(80, 80), (40, 40), (20, 20)], locations, weights, points)

    return Workload(
        "multi_scale_deformable_attention",
        f"300 queries, points {'+'.join(map(str, points))}",
        draw,
        partial(call, ops.multi_scale_deformable_attention),
        partial(call, published.deformable_attention),
        has_layouts=False,
        positions=(1,),
    )


def _sliced_attention(width: int, heads: int) -> Workload:
    def draw(batch: int) -> list[Tensor]:
        shapes = [(3, 416, 416), (3, 416), (416, 416), (416,), (400, 416)]
        x = torch.randn(batch, 400, width)
        return [x, *(torch.randn(shape) / width**0.5 for shape in shapes)]

    def run(
        x: Tensor, qkv: Tensor, qkv_bias: Tensor, out: Tensor, out_bias: Tensor, position: Tensor
    ) -> Tensor:
        return ops.sliced_attention(x, qkv, qkv_bias, out, out_bias, heads, position=position)

    case, plain = (
        f"400 tokens, e={width}, {heads} heads",
        partial(published.sliced_attention, heads),
    )
    return Workload("sliced_attention", case, draw, run, plain, has_layouts=False)


def _single_head(queries: int, keys: int, width: int, value_width: int) -> Workload:
    def draw(batch: int) -> list[Tensor]:
        sizes = [(queries, width), (keys, width), (keys, value_width)]
        return [torch.randn(batch, tokens, 1, channels) for tokens, channels in sizes]

    case, run = f"{queries} queries, {keys} keys, one head", ops.multi_head_attention
    return Workload("multi_head_attention", case, draw, run, published.attention, has_layouts=False)


_FIVE_BRANCHES = [(1, 1, 1), (1, 31, 1), (31, 1, 1), (31, 31, 1), (5, 5, 1)]
_DILATED = [(13, 13, 1), (5, 5, 1), (7, 7, 2), (3, 3, 3), (3, 3, 4), (3, 3, 5)]

HEADLINE_WORKLOADS = [
    _depthwise("3+5+7", 384, 40, [(3, 3, 1), (5, 5, 1), (7, 7, 1)], True),
    _depthwise("five to 31x31", 96, 80, _FIVE_BRANCHES, True),
    _depthwise("dilated 13x13", 256, 80, _DILATED, False),
    _fft_attention("full mask", 80, True),
    _dfaf(),
    _deformable_attention([4, 4, 4]),
    _sliced_attention(288, 32),
]

GPU_WORKLOADS = [
    *HEADLINE_WORKLOADS,
    _depthwise("cascade 5x5", 32, 160, [(5, 5, 1)], False),
    _fft_attention("per channel", 1, False),
    _sliced_attention(352, 16),
    _sliced_attention(256, 8),
    _sliced_attention(416, 1),
]

WORKLOADS = [
    *HEADLINE_WORKLOADS,
    _depthwise("dilated 13x13", 256, 20, _DILATED, False),
    *(
        _depthwise(f"cascade {size}x{size}", channels // narrowing, side, [(size, size, 1)], False)
        for channels, side in ((32, 160), (64, 80), (32, 40), (32, 20))
        for size, narrowing in ((5, 1), (7, 2))
    ),
    _fft_attention("per channel", 1, False),
    _deformable_attention([3, 6, 3]),
    _sliced_attention(352, 16),
    _sliced_attention(256, 8),
    _single_head(1600, 1600, 16, 64),
    _single_head(400, 50, 32, 128),
]
