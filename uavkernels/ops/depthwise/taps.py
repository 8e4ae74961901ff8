"""Merges the branches into one table of taps for the GPU, and splits that table's gradient."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uavkernels.ops.constants import cached_constant, cached_table
from uavkernels.ops.torch_internals import flatten_together

Tap = tuple[int, int]  # Rows down and columns across, from the output pixel.

SEGMENT_LENGTHS = (1, 3, 5, 7)
# A tap further away is outside any map, and a segment of wider steps is not worth its overflow.
_FURTHEST, _WIDEST_STEP = 2**30, 1024


class Branches(NamedTuple):
    shapes: tuple[tuple[int, int, int], ...]  # Height, width and dilation.
    biases: int
    identity: bool

    @classmethod
    def of(cls, dilations: list[int], identity: bool, parameters: list[Tensor]) -> "Branches":
        shapes = tuple((*w.shape[2:], d) for w, d in zip(parameters, dilations, strict=False))
        return cls(shapes, len(parameters) - len(shapes), identity)  # type: ignore[arg-type]

    def taps(self) -> list[Tap]:
        """Return the tap of each of a channel's weights, in the weights' order."""

        def offsets(side: int, dilation: int) -> list[int]:
            exact = ((index - side // 2) * dilation for index in range(side))
            return [max(-_FURTHEST, min(_FURTHEST, offset)) for offset in exact]

        return [(y, x) for h, w, d in self.shapes for y in offsets(h, d) for x in offsets(w, d)]


@dataclass(frozen=True, eq=False)
class Table:
    """A slot for each tap that a kernel applies, and a last one for the bias."""

    branches: Branches
    slots: tuple[Tap, ...]  # Where a tap repeats, only its first slot has a weight.

    def merge(self, parameters: list[Tensor], dim: int, mirrored: bool = False) -> Tensor:
        """Return the merged float32 weights, with slots along `dim` and channels along the other.

        If `mirrored`, they have no bias and turn the output's gradient into the input's.
        """
        first = parameters[0]
        packed = flatten_together([*parameters, cached_constant((0, 1), first.dtype, first.device)])
        terms = packed.take(cached_table(first.device, _places, self, len(first), dim, mirrored))
        return terms.float() if terms.dim() == 2 else terms.sum(0, dtype=torch.float32)

    def split(self, gradient: Tensor, parameters: list[Tensor]) -> list[Tensor]:
        """Return each parameter's gradient, from the table's of shape (channels, slots + 1)."""
        packed = gradient.index_select(1, cached_table(gradient.device, _targets, self))
        if all(parameter.dtype == parameters[0].dtype for parameter in parameters):
            packed = packed.to(parameters[0].dtype)
        sizes = [parameter.numel() // len(packed) for parameter in parameters]
        parts = [packed.new_empty(parameter.shape) for parameter in parameters]
        torch.split_with_sizes_copy(packed, sizes, 1, out=[p.view(len(p), -1) for p in parts])
        return [part.to(like.dtype) for part, like in zip(parts, parameters, strict=True)]

    def first_slots(self) -> dict[Tap, int]:
        return {tap: slot for slot, tap in reversed(list(enumerate(self.slots)))}


def _places(table: Table, channels: int, dim: int, mirrored: bool) -> Tensor:
    """Return where each term of each merged weight lies, in the parameters followed by 0 and 1.

    Terms lie along the first of three axes, which is left out if there is nothing to add up.
    """
    sizes = [h * w for h, w, _ in table.branches.shapes] + [1] * table.branches.biases
    parts = torch.arange(channels * sum(sizes)).split([channels * size for size in sizes])
    zero_and_one = channels * sum(sizes) + torch.arange(2).expand(channels, 2)
    by_column = torch.cat([*(part.view(channels, -1) for part in parts), zero_and_one], dim=1).T
    return by_column[_sources(table, mirrored)].movedim(1, 1 + dim).squeeze(0).contiguous()


def _sources(table: Table, mirrored: bool) -> Tensor:
    """Return which of a channel's numbers add up to each slot, as (terms, slots + 1)."""
    taps, slot_of, sign = table.branches.taps(), table.first_slots(), -1 if mirrored else 1
    zero = len(taps) + table.branches.biases
    columns: list[list[int]] = [[] for _ in table.slots]
    for column, (y, x) in enumerate(taps):
        columns[slot_of[sign * y, sign * x]].append(column)
    if table.branches.identity:
        columns[slot_of[0, 0]].append(zero + 1)
    columns.append([] if mirrored else list(range(len(taps), zero)))
    depth = max(map(len, columns))
    return torch.tensor([terms + [zero] * (depth - len(terms)) for terms in columns]).T


def _targets(table: Table) -> Tensor:
    slot_of, biases = table.first_slots(), [len(table.slots)] * table.branches.biases
    return torch.tensor([slot_of[tap] for tap in table.branches.taps()] + biases)


@dataclass(frozen=True, eq=False)
class Segments(Table):
    """Slots in horizontal runs, whose taps share the pixels that a kernel has loaded."""

    length: int
    step: int  # Columns from one tap of a run to the next.

    @property
    def count(self) -> int:
        return len(self.slots) // self.length

    def starts(self, device: torch.device) -> Tensor:
        """Return each run's first tap, as a tensor of shape (count, 2)."""
        return cached_table(device, _starts, self)


def _starts(segments: Segments) -> Tensor:
    return torch.tensor(segments.slots[:: segments.length], dtype=torch.int32)


@functools.cache
def as_segments(branches: Branches) -> Segments:
    """Cover the taps with the cheapest runs of one length, which hold no taps but these."""
    taps = set(branches.taps())
    step = math.gcd(*(x for _, x in taps))
    step = step if 0 < step <= _WIDEST_STEP else 1
    stretches = defaultdict(list)  # Of adjacent taps, by the first of them.
    first_of: dict[Tap, Tap] = {}
    for y, x in sorted(taps):
        first_of[y, x] = first_of.get((y, x - step), (y, x))
        stretches[first_of[y, x]].append((y, x))

    def cover(length: int) -> Segments:
        runs = (
            stretch[min(start, len(stretch) - length) :][:length]
            for stretch in stretches.values()
            for start in range(0, len(stretch), length)
        )
        return Segments(branches, tuple(tap for run in runs for tap in run), length, step)

    shortest = min(map(len, stretches.values()))
    covers = [cover(length) for length in SEGMENT_LENGTHS if length <= shortest]
    # Loading a run's pixels takes about as long as applying three taps.
    return min(covers, key=lambda segments: segments.count * (segments.length + 3))


@dataclass(frozen=True, eq=False)
class Rectangle(Table):
    """A slot for every tap of one dense kernel, row by row."""

    height: int
    width: int


@functools.cache
def as_rectangle(branches: Branches) -> Rectangle:
    down, across = reach(branches)
    slots = tuple((y, x) for y in range(-down, down + 1) for x in range(-across, across + 1))
    return Rectangle(branches._replace(identity=False), slots, 2 * down + 1, 2 * across + 1)


def reach(branches: Branches) -> Tap:
    down, across = (max(s[axis] // 2 * s[2] for s in branches.shapes) for axis in (0, 1))
    return down, across
