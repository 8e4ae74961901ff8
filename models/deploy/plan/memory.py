"""Decides where each buffer lies: inside a concatenation, and then in the arena."""

from collections import defaultdict

import torch

from uavkernels.models.deploy.plan.lowering.rules import apply
from uavkernels.models.deploy.plan.steps import Elementwise, Graph, Step
from uavkernels.models.deploy.plan.views import Buffer, View, collapse, new_view

CACHE_LINE = 16  # In floats, which the arena's sizes and offsets count.


def gather_results(graph: Graph) -> None:
    """Add steps that copy the results, one after another, into one buffer."""
    buffer, offset = Buffer(sum(view.size for view in graph.results)), 0
    for index, view in enumerate(graph.results):
        graph.results[index] = new_view(*view.shape)._replace(buffer=buffer, offset=offset)
        graph.steps.append(apply(graph.results[index], view))
        offset += view.size


def remove_copies(graph: Graph) -> None:
    """Let steps write straight to where their output is copied, such as a concatenation."""
    users: dict[Buffer, set[Step]] = defaultdict(set)
    for step in graph.steps:
        for buffer in step.reads() + step.writes():
            users[buffer].add(step)
    kept = []
    for step in graph.steps:
        rows = _destination(step)
        source = step.input().buffer if rows else None
        if rows and source and _move(source, rows, users[source] - {step}):
            users[rows.buffer] = (users[rows.buffer] | users[source]) - {step}
        else:
            kept.append(step)
    graph.steps = kept


def _destination(step: Step) -> View | None:
    """Return the rows that a step fills, if it only copies a whole buffer into them."""
    if not (isinstance(step, Elementwise) and step.is_copy):
        return None
    source, (out,) = step.input(), collapse(step.outputs)
    if source.is_constant or not source.is_whole() or not source.as_rows(source.size):
        return None
    return out.as_rows(out.shape[-1]) if out.shape else None


def _move(buffer: Buffer, rows: View, users: set[Step]) -> bool:
    """Move a buffer into rows of another, if each view of it is then still a strided view."""
    moved = {
        view: _moved(view, rows)
        for step in users
        for view in (*step.outputs, *step.inputs)
        if view and view.buffer is buffer
    }
    if None in moved.values():
        return False
    for step in users:
        step.outputs = [moved.get(view) or view for view in step.outputs]
        step.inputs = [view and (moved.get(view) or view) for view in step.inputs]
    return True


def _moved(view: View, rows: View) -> View | None:
    length, pitch = rows.shape[1], rows.strides[0]
    row, column = divmod(view.offset, length)
    steps = [divmod(stride, length) for stride in view.strides]
    reach = sum((size - 1) * across for size, (_, across) in zip(view.shape, steps, strict=True))
    if column + reach >= length:
        return None
    strides = tuple(down * pitch + across for down, across in steps)
    return View(rows.buffer, rows.offset + row * pitch + column, view.shape, strides)


def floats_in(buffer: Buffer) -> int:
    """Return the room that a buffer takes, in whole cache lines."""
    line_bytes = CACHE_LINE * torch.float32.itemsize
    return -(-buffer.size * buffer.dtype.itemsize // line_bytes) * CACHE_LINE


def place(graph: Graph) -> dict[Buffer, int]:
    """Return each buffer's offset in the arena. Buffers that never live together share room."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(graph.steps):
        for buffer in step.reads() + step.writes():
            first.setdefault(buffer, index)
            last[buffer] = index
    results = graph.results[0].buffer
    last[results] = len(graph.steps)

    # The results come first, where the executor looks for them, and then the largest buffers.
    placed: list[tuple[int, int, int, int]] = []
    offsets = {}
    for buffer in sorted(first, key=lambda each: (each is not results, -floats_in(each))):
        born, dies, size, offset = first[buffer], last[buffer], floats_in(buffer), 0
        for start, end in sorted((a, b) for a, b, i, j in placed if i <= dies and born <= j):
            if offset + size <= start:
                break
            offset = max(offset, end)
        placed.append((offset, offset + size, born, dies))
        offsets[buffer] = offset
    return offsets
