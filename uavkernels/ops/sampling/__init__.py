"""Weighted bilinear sampling on a GPU. Both deformable ops are this one computation.

Each head of each query sums a few samples. For `deformable_grid_sample` the queries are the
pixels, the heads are the groups, and each takes one sample, placed relative to its own pixel.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uavkernels.ops.gpu.availability import load
from uavkernels.ops.gpu.matrices import ceil_div, check_rows

# In the sorted backward, corners off the map share spare rows, this many to a row.
CORNERS_IN_A_SPARE_ROW = 256


class Samples(NamedTuple):
    value: Tensor  # (B * tokens, heads * width)
    positions: Tensor  # (B * queries, heads * points * 2), float32.
    weights: Tensor | None  # (B * queries, heads * points), or one column for all heads.
    levels: Tensor  # (points, 3), int32: the first token, height and width of each point's map.
    batch: int
    heads: int
    relative: bool  # Positions are pixels from the query's own, not shares of the map's sides.

    @property
    def items(self) -> int:
        return len(self.positions) * self.heads

    @property
    def width(self) -> int:
        return self.value.shape[1] // self.heads

    def sizes(self) -> tuple[int, ...]:
        """Return the items, heads, width, queries, tokens, and the weights' step between heads."""
        queries, tokens = len(self.positions) // self.batch, len(self.value) // self.batch
        shared = self.weights is None or self.weights.shape[1] == 1
        return (
            self.items,
            self.heads,
            self.width,
            queries,
            tokens,
            0 if shared else len(self.levels),
        )


class Gradients(NamedTuple):
    """Dense and float32. Either `value` is added to, or the next two say what to add to it."""

    positions: Tensor
    weights: Tensor  # One for each head, even if they share a weight.
    value: Tensor | None
    targets: Tensor | None  # (items * points * 4,), int32: each corner's token * heads + head.
    factors: Tensor | None


def _is_sorted() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def route(width: int, points: int) -> str:
    return f"{'sorted' if _is_sorted() else 'atomic'}, {width} channels from {points} points"


def forward(backend: str, samples: Samples, add_to: Tensor | None = None) -> Tensor:
    check_rows(max(samples.items, len(samples.value) * samples.heads))
    out = samples.value.new_empty(len(samples.positions), samples.value.shape[1])
    load("sampling", backend).sample(samples, add_to, out)
    return out


def backward(backend: str, samples: Samples, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the float32 gradients of the value, the positions and the weights."""
    rows, columns = samples.positions.shape
    new = samples.positions.new_empty
    positions, weights = new(rows, columns), new(rows, columns // 2)
    if not _is_sorted():
        value = new(samples.value.shape).zero_()
        load("sampling", backend).differentiate(
            samples, grad, Gradients(positions, weights, value, None, None)
        )
        return value, positions, weights
    targets, factors = new(2 * rows * columns, dtype=torch.int32), new(2 * rows * columns)
    gradients = Gradients(positions, weights, None, targets, factors)
    load("sampling", backend).differentiate(samples, grad, gradients)
    return _sum_in_order(samples, grad, targets, factors), positions, weights


def _sum_in_order(samples: Samples, grad: Tensor, targets: Tensor, factors: Tensor) -> Tensor:
    """Add up each token's terms in a fixed order, which atomic additions do not have."""
    rows, corners = len(samples.value) * samples.heads, len(targets)
    spare = rows + torch.arange(corners, device=grad.device) // CORNERS_IN_A_SPARE_ROW
    targets, order = targets.where(targets >= 0, spare).sort(stable=True)
    all_rows = torch.arange(rows + ceil_div(corners, CORNERS_IN_A_SPARE_ROW), device=grad.device)
    sums = F.embedding_bag(
        order // (corners // samples.items),
        grad.detach().float().reshape(samples.items, -1),
        torch.searchsorted(targets, all_rows),
        mode="sum",
        per_sample_weights=factors[order],
    )
    return sums[:rows].view(samples.value.shape)
