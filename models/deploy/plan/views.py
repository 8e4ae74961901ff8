"""Strided views of memory that does not exist yet, and their arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Buffer:
    """The storage of one tensor. It lies in the arena, unless it is a constant."""

    size: int
    dtype: torch.dtype = torch.float32
    constant: Tensor | None = None


class View(NamedTuple):
    """A tensor as a part of a buffer. Its offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None

    def tensor(self) -> Tensor:
        """Return the values of a constant."""
        assert self.buffer.constant is not None
        return self.buffer.constant.as_strided(self.shape, self.strides, self.offset)

    def permute(self, order: Sequence[int]) -> "View":
        """Return the listed axes. Those left out must have a size of 1."""
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def narrow(self, axis: int, start: int, length: int) -> "View":
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(offset=self.offset + start * self.strides[axis], shape=tuple(shape))

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcast to a shape."""
        strides = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        added = [0] * (len(shape) - len(strides))
        return View(self.buffer, self.offset, tuple(shape), (*added, *strides))

    def as_map(self) -> "View":
        """Turn (H, W, C) into (1, C, H, W)."""
        return self.expand((1, *self.shape)).permute((0, 3, 1, 2))

    def is_same(self, other: "View") -> bool:
        """Return whether both are one tensor. An axis of size 1 may have any stride."""
        return self.expand(self.shape) == other.expand(other.shape)

    def memory_order(self) -> list[int]:
        """List the axes that are longer than 1, the one with the largest stride first."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return sorted(axes, key=lambda axis: -self.strides[axis])

    def is_whole(self) -> bool:
        """Return whether this holds each element of its buffer once."""
        (flat,) = collapse([self.permute(self.memory_order())])
        return self.size == self.buffer.size and flat.strides in ((), (1,))

    def as_rows(self, length: int) -> "View | None":
        """Return these elements, in this order, as evenly spaced contiguous rows, if they are."""
        (flat,) = collapse([self])
        shape = self.size // length, length
        if flat.strides in ((), (1,)) and self.size % length == 0:
            return View(self.buffer, self.offset, shape, (length, 1))
        if length == 1 and len(flat.shape) == 1:
            return View(self.buffer, self.offset, shape, (flat.strides[0], 1))
        return flat if flat.shape == shape and flat.strides[1] == 1 else None


def view_of(tensor: Tensor, buffer: Buffer | None = None) -> View:
    """Describe a tensor that lies in a buffer. Without one, the tensor is a constant."""
    buffer = buffer or Buffer(tensor.numel(), tensor.dtype, tensor.detach())
    return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def new_view(*shape: int) -> View:
    """Describe a contiguous tensor in a new buffer."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return View(Buffer(math.prod(shape)), 0, shape, strides)


def new_map(channels: int, height: int, width: int) -> View:
    """Describe a channels-last map (1, C, H, W) in a new buffer."""
    return new_view(1, height, width, channels).permute((0, 3, 1, 2))


def collapse(views: Sequence[View]) -> list[View]:
    """Join neighbouring axes that all these views, which have one shape, step through evenly."""
    kept: list[int] = []
    shape: list[int] = []
    for axis, size in enumerate(views[0].shape):
        if size == 1:
            continue
        if kept and all(view.strides[kept[-1]] == size * view.strides[axis] for view in views):
            kept[-1] = axis
            shape[-1] *= size
        else:
            kept.append(axis)
            shape.append(size)
    return [
        View(view.buffer, view.offset, tuple(shape), tuple(view.strides[axis] for axis in kept))
        for view in views
    ]
