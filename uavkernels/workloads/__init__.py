"""Each op on the shapes that the papers run it on. The benchmarks and the demo time these."""

from dataclasses import replace

from torch import Tensor

from uavkernels import ops
from uavkernels.workloads import maps, published, tokens
from uavkernels.workloads.workload import Workload

__all__ = ["Workload", "headline_workloads", "other_workloads", "workloads"]

FULL_WIDTH = 416  # Of the supernet's weights.


def _size(side: int, tenfold: bool) -> tuple[int, int]:
    return (side * 25 // 8, side * 16 // 5) if tenfold else (side, side)


def _tokens(tenfold: bool) -> int:
    return 4000 if tenfold else 400


def _depthwise(
    case: str,
    channels: int,
    side: int,
    branches: tuple[tuple[int, int, int], ...],
    identity: bool,
    tenfold: bool,
) -> Workload:
    kernels, dilations = [(h, w) for h, w, _ in branches], [step for *_, step in branches]
    workload = maps.depthwise((channels, *_size(side, tenfold)), kernels, dilations, identity)
    return replace(workload, case=f"{case}, {channels}x{side}x{side}")


def _fft_attention(has_mask: bool, tenfold: bool) -> Workload:
    workload = maps.fft_attention((96, *_size(80, tenfold)), per_channel=not has_mask)
    return replace(workload, case=f"{'full mask' if has_mask else 'per channel'}, 96x80x80")


def _dfaf(tenfold: bool) -> Workload:
    one = maps.grid_sample((256, *_size(80, tenfold)), groups=2)

    def draw(batch: int) -> list[Tensor]:
        return one.draw(batch) + one.draw(batch)

    def run(*inputs: Tensor) -> Tensor:
        first = ops.deformable_grid_sample(*inputs[:3])
        return ops.deformable_grid_sample(*inputs[3:], add_to=first)

    def plain(*inputs: Tensor) -> Tensor:
        return published.gated_sample(*inputs[:3]) + published.gated_sample(*inputs[3:])

    case = "two gated, 256x80x80"
    return replace(one, case=case, draw=draw, run=run, published=plain, positions=(1, 4))


def _deformable_attention(tenfold: bool) -> Workload:
    levels = [_size(side, tenfold) for side in (80, 40, 20)]
    workload = tokens.deformable_attention((300, 8, 32), levels, (3, 6, 3))
    return replace(workload, case="300 queries, points 3+6+3")


def _sliced_attention(width: int, heads: int, tenfold: bool) -> Workload:
    workload = tokens.sliced_attention((_tokens(tenfold), width), heads, FULL_WIDTH)
    return replace(workload, case=f"400 tokens, e={width}, {heads} heads")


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


def other_workloads(tenfold: bool = False) -> list[Workload]:
    """Return a case for each op that `workloads` leaves out."""
    count = _tokens(tenfold)
    by_case = {
        "400 tokens, 32 heads of 9": tokens.attention((count, 32, 9)),
        "400 tokens, e=288 to 352": tokens.sliced_linear((count, 288), 352, FULL_WIDTH),
        "400 tokens, e=288": tokens.sliced_layer_norm((count, 288), FULL_WIDTH),
        "3x3 with SiLU, 128x40x40": maps.convolution((128, *_size(40, tenfold))),
    }
    return [replace(workload, case=case) for case, workload in by_case.items()]
