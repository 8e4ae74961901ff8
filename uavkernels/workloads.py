"""Each op on the shapes that the papers run it on. The benchmarks and the demo time these."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels import ops
from uavkernels.ops.dispatch import backend

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    op: str
    case: str
    draw: Callable[[], list[Tensor]]
    run: Function
    # The usual grid_sample formula, where the reference pads its maps and so is slower than it.
    published: Function | None = None
    has_layouts: bool = True

    def inputs(self, channels_last: bool = True) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            tensors = self.draw()
        if not (channels_last and self.has_layouts):
            return tensors
        return [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in tensors]

    def on(self, name: str) -> Function:
        return backend(name)(self.run)

    def exact(self) -> Tensor:
        return self.on("reference")(*(tensor.double() for tensor in self.inputs(False)))


def _depthwise(
    case: str, channels: int, side: int, branches: list[tuple[int, int, int]], identity: bool
) -> Workload:
    def draw() -> list[Tensor]:
        weights = [torch.randn(channels, 1, h, w) / (h * w) ** 0.5 for h, w, _ in branches]
        biases = [torch.randn(channels) for _ in branches]
        return [torch.randn(1, channels, side, side), *weights, *biases]

    def run(x: Tensor, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[: len(branches)], parameters[len(branches) :]
        dilations = [dilation for *_, dilation in branches]
        return ops.multi_kernel_depthwise_conv2d(
            x, weights, biases, dilations=dilations, identity=identity
        )

    return Workload("multi_kernel_depthwise_conv2d", f"{case}, {channels}x{side}x{side}", draw, run)


def _draw_fft(weight_side: int, with_value: bool) -> list[Tensor]:
    maps = [torch.randn(1, 96, side, side) for side in (80, weight_side, 80)]
    return [*maps[:2], torch.randn(96), torch.randn(96), *(maps[2:] if with_value else [])]


def _run_fft(
    x: Tensor, weight: Tensor, alpha: Tensor, beta: Tensor, value: Tensor | None = None
) -> Tensor:
    return ops.fft_channel_attention(x, weight, alpha, beta, value=value)


def _draw_dfaf() -> list[Tensor]:
    return [torch.randn(1, channels, 80, 80) for channels in (256, 4, 1) * 2]


def _run_dfaf(*inputs: Tensor) -> Tensor:
    first = ops.deformable_grid_sample(*inputs[:3])
    return ops.deformable_grid_sample(*inputs[3:], add_to=first)


def _published_dfaf(*inputs: Tensor) -> Tensor:
    def gated_sample(x: Tensor, offsets: Tensor, gate: Tensor) -> Tensor:
        side = x.shape[-1]
        axis = torch.linspace(-1, 1, side)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)
        grid = grid + offsets.reshape(-1, 2, side, side).permute(0, 2, 3, 1) * (2 / (side - 1))
        groups = x.reshape(len(grid), -1, side, side)
        return gate * F.grid_sample(groups, grid, align_corners=True).reshape(x.shape)

    return gated_sample(*inputs[:3]) + gated_sample(*inputs[3:])


def _deformable_attention(points: list[int]) -> Workload:
    shapes = [(80, 80), (40, 40), (20, 20)]

    def draw() -> list[Tensor]:
        weights = torch.randn(1, 300, 8, sum(points)).softmax(-1)
        return [torch.randn(1, 8400, 8, 32), torch.rand(*weights.shape, 2), weights]

    def run(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return ops.multi_scale_deformable_attention(value, shapes, locations, weights, points)

    def published(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value[0].permute(1, 2, 0).split([h * w for h, w in shapes], dim=2)
        grids = (2 * locations[0] - 1).transpose(0, 1).split(points, dim=2)
        samples = [
            F.grid_sample(level.unflatten(2, shape).contiguous(), grid, align_corners=False)
            for level, shape, grid in zip(maps, shapes, grids, strict=True)
        ]
        out = (torch.cat(samples, dim=-1) * weights[0].transpose(0, 1)[:, None]).sum(-1)
        return out.flatten(0, 1).T[None]

    case = f"300 queries, points {'+'.join(map(str, points))}"
    return Workload("multi_scale_deformable_attention", case, draw, run, published, False)


def _sliced_attention(width: int, heads: int) -> Workload:
    def draw() -> list[Tensor]:
        shapes = [(3, 416, 416), (3, 416), (416, 416), (416,), (400, 416)]
        return [torch.randn(1, 400, width), *(torch.randn(shape) / width**0.5 for shape in shapes)]

    def run(
        x: Tensor, qkv: Tensor, qkv_bias: Tensor, out: Tensor, out_bias: Tensor, position: Tensor
    ) -> Tensor:
        return ops.sliced_attention(x, qkv, qkv_bias, out, out_bias, heads, position=position)

    case = f"400 tokens, e={width}, {heads} heads"
    return Workload("sliced_attention", case, draw, run, has_layouts=False)


def _single_head(queries: int, keys: int, width: int, value_width: int) -> Workload:
    def draw() -> list[Tensor]:
        sizes = [(queries, width), (keys, width), (keys, value_width)]
        return [torch.randn(1, tokens, 1, channels) for tokens, channels in sizes]

    case = f"{queries} queries, {keys} keys, one head"
    return Workload("multi_head_attention", case, draw, ops.multi_head_attention, has_layouts=False)


_FIVE_BRANCHES = [(1, 1, 1), (1, 31, 1), (31, 1, 1), (31, 31, 1), (5, 5, 1)]
_DILATED = [(13, 13, 1), (5, 5, 1), (7, 7, 2), (3, 3, 3), (3, 3, 4), (3, 3, 5)]

HEADLINE_WORKLOADS = [
    _depthwise("3+5+7", 384, 40, [(3, 3, 1), (5, 5, 1), (7, 7, 1)], True),
    _depthwise("five to 31x31", 96, 80, _FIVE_BRANCHES, True),
    _depthwise("dilated 13x13", 256, 80, _DILATED, False),
    Workload(
        "fft_channel_attention", "full mask, 96x80x80", partial(_draw_fft, 80, True), _run_fft
    ),
    Workload(
        "deformable_grid_sample", "two gated, 256x80x80", _draw_dfaf, _run_dfaf, _published_dfaf
    ),
    _deformable_attention([4, 4, 4]),
    _sliced_attention(288, 32),
]

WORKLOADS = [
    *HEADLINE_WORKLOADS,
    _depthwise("dilated 13x13", 256, 20, _DILATED, False),
    *(
        _depthwise(f"cascade {size}x{size}", channels // narrowing, side, [(size, size, 1)], False)
        for channels, side in ((32, 160), (64, 80), (32, 40), (32, 20))
        for size, narrowing in ((5, 1), (7, 2))
    ),
    Workload(
        "fft_channel_attention", "per channel, 96x80x80", partial(_draw_fft, 1, False), _run_fft
    ),
    _deformable_attention([3, 6, 3]),
    _sliced_attention(352, 16),
    _sliced_attention(256, 8),
    _single_head(1600, 1600, 16, 64),
    _single_head(400, 50, 32, 128),
]


class Measurement(NamedTuple):
    error: float
    seconds: float


def compare_with_pytorch(workload: Workload, rounds: int = 5) -> tuple[Measurement, Measurement]:
    """Our CPU kernel's forward pass, then plain PyTorch's, each on its faster layout."""
    functions = workload.on("cpu"), workload.published or workload.on("reference")
    layouts = [workload.inputs(channels_last) for channels_last in (True, False)]
    calls = [partial(function, *inputs) for function in functions for inputs in layouts]
    seconds = _median_seconds(calls, rounds)
    exact = workload.exact()
    ours, plain = (
        Measurement(relative_error(calls[i](), exact), min(seconds[i : i + 2])) for i in (0, 2)
    )
    return ours, plain


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.detach() - exact).abs().max() / exact.abs().max())


def _median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Times the calls in turn, so that a noisy moment slows them all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, samples, strict=True):
            call()  # Warms the caches and the allocator, which the previous rival disturbed.
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]
