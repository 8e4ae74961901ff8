"""Folds steps into their neighbours, so that fewer maps travel to memory and back."""

import math
from dataclasses import replace
from itertools import pairwise

from uavkernels.models.deploy.plan.lowering.rules import apply, is_channels_last
from uavkernels.models.deploy.plan.steps import (
    Convolution,
    Elementwise,
    Graph,
    Operation,
    Pad,
    Pixels,
    Pool,
    Step,
    Windows,
)
from uavkernels.models.deploy.plan.views import Buffer, View


def fuse(graph: Graph) -> None:
    """Rewrite the graph's steps in place. No `Pad` is left."""
    graph.steps = [_as_pool(step) or step for step in graph.steps]
    readers = graph.count_readers()
    # The steps that write a whole buffer which only one step reads.
    private: dict[Buffer, Step] = {}
    steps: dict[Step, None] = {}  # An ordered set.
    for step in graph.steps:
        while found := _merge_with_a_writer(step, private):
            writer, step = found
            del steps[writer]
        steps[step] = None
        out = step.outputs[0]
        if len(step.outputs) == 1 and readers[out.buffer] == 1 and out.is_whole():
            private[out.buffer] = step
    graph.steps = [part for step in steps for part in _without_pad(step)]


def _merge_with_a_writer(step: Step, private: dict[Buffer, Step]) -> tuple[Step, Step] | None:
    """Return the writer of one of a step's inputs, and the step that replaces the two."""
    for index, view in enumerate(step.inputs):
        writer = private.get(view.buffer) if view and view.is_whole() else None
        if writer is not None and (merged := _merge(writer, step, index)):
            return writer, merged
    return None


def _merge(writer: Step, reader: Step, index: int) -> Step | None:
    """Return one step that does the work of both, where input `index` is the writer's output."""
    if isinstance(reader, Elementwise):
        out, x = reader.outputs[0], reader.input(index)
        if x.strides != out.strides or not out.is_whole():
            return None
        merged = _with_elementwise(writer, reader, index)
        return merged and replace(merged, outputs=[writer.outputs[0]._replace(buffer=out.buffer)])
    if index > 0 or not writer.outputs[0].is_same(reader.input()):
        return None
    if isinstance(writer, Pixels) and isinstance(reader, Pad):
        black = reader.corner == (0, 0) and bool((writer.table[:, 0] == reader.value).all())
        return replace(writer, outputs=reader.outputs) if black else None
    if isinstance(writer, Pad) and isinstance(reader, Convolution) and writer.value == 0:
        padding = reader.padding[0] + writer.corner[0], reader.padding[1] + writer.corner[1]
        return replace(reader, inputs=[writer.input(), *reader.inputs[1:]], padding=padding)
    if isinstance(reader, Pool) and reader.maximum:
        return _with_earlier_windows(writer, reader)
    return None


def _with_elementwise(writer: Step, reader: Elementwise, index: int) -> Step | None:
    other, operation = reader.input(1 - index), reader.operation
    if (
        isinstance(writer, Pixels)
        and index == 0
        and operation in (Operation.SUBTRACT, Operation.DIVIDE)
    ):
        rows = other.as_rows(3)
        if rows and rows.is_constant and rows.strides[0] == 0 and not reader.activation:
            table, values = writer.table, rows.tensor()[:1].T
            table = table - values if operation == Operation.SUBTRACT else table / values
            return replace(writer, table=table)
    if isinstance(writer, Elementwise) and operation == Operation.COPY and not writer.activation:
        return replace(writer, activation=reader.activation)
    if isinstance(writer, Convolution) and writer.inputs[2] is None:
        return _with_epilogue(writer, reader, other)
    return None


def _with_epilogue(conv: Convolution, reader: Elementwise, other: View) -> Step | None:
    x, before, _ = conv.inputs
    operation, activation = reader.operation, reader.activation
    is_linear = not conv.activation and (conv.scale, conv.shift) == (1, 0)
    if operation == Operation.COPY:
        return replace(conv, activation=activation) if is_linear else None
    if activation:  # A reader gains its activation only after it has had its turn here.
        return None
    if other.is_constant and not any(other.strides):
        value = other.tensor()[(0,) * len(other.shape)].item()
        if operation == Operation.MULTIPLY:
            return replace(conv, scale=conv.scale * value, shift=conv.shift * value)
        return replace(conv, shift=conv.shift + value) if operation == Operation.ADD else None
    rows = other.as_rows(len(conv.weight))
    if rows is None:
        return None
    if is_linear and before is None and rows.is_constant and rows.strides[0] == 0:
        values = rows.tensor()[0]
        if operation == Operation.MULTIPLY:
            weight = conv.weight * values[:, None, None, None]
            return replace(conv, weight=weight, bias=conv.bias * values)
        if operation == Operation.ADD:
            return replace(conv, bias=conv.bias + values)
    if operation != Operation.ADD:
        return None
    return replace(conv, inputs=[x, rows, None] if is_linear and not before else [x, before, rows])


def _with_earlier_windows(writer: Step, pool: Pool) -> Step | None:
    """Return a maximum that reads past padding with -inf, or past another maximum."""
    if isinstance(writer, Pad) and writer.value == -math.inf:
        axes = zip((pool.rows, pool.columns), writer.corner, writer.input().shape[2:], strict=True)
        rows, columns = (
            [(max(first - start, 0), min(last - start, size)) for first, last in windows]
            for windows, start, size in axes
        )
        if all(first < last for first, last in rows + columns):
            return Pool(pool.outputs, writer.inputs, True, rows, columns)
    if isinstance(writer, Pool) and writer.maximum and _has_no_gaps(writer.rows + writer.columns):
        rows = [(writer.rows[first][0], writer.rows[last - 1][1]) for first, last in pool.rows]
        columns = [(writer.columns[a][0], writer.columns[b - 1][1]) for a, b in pool.columns]
        return Pool(pool.outputs, writer.inputs, True, rows, columns)
    return None


def _has_no_gaps(windows: Windows) -> bool:
    return all(after[0] <= before[1] for before, after in pairwise(windows))


def _as_pool(step: Step) -> Pool | None:
    """Return the pool that a maximum of a map and its neighbouring rows or columns is."""
    if not isinstance(step, Elementwise) or step.operation != Operation.MAXIMUM or step.activation:
        return None
    a, b = step.input(0), step.input(1)
    for axis in range(2 if len(a.shape) == 3 else 0):
        if b == a.narrow(axis, 1, a.shape[axis]):
            both = a.narrow(axis, 0, a.shape[axis] + 1)
            out, x = step.outputs[0].as_map(), both.as_map()
            rows, columns = (
                [(i, i + 1 + (each == axis)) for i in range(a.shape[each])] for each in (0, 1)
            )
            if is_channels_last(out) and is_channels_last(x):
                return Pool([out], [x], True, rows, columns)
    return None


def _without_pad(step: Step) -> list[Step]:
    """Turn padding that no neighbour took into a fill of each margin and a copy."""
    if not isinstance(step, Pad):
        return [step]
    inner, x, margins = step.outputs[0], step.input(), []
    for axis, start in zip((2, 3), step.corner, strict=True):
        end = start + x.shape[axis]
        margins += [inner.narrow(axis, 0, start), inner.narrow(axis, end, inner.shape[axis] - end)]
        inner = inner.narrow(axis, start, x.shape[axis])
    return [*(apply(margin, step.value) for margin in margins if margin.size), apply(inner, x)]
