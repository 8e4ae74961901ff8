"""Convolves a map before it is enlarged and not after, which takes a quarter of the products."""

from collections import defaultdict
from dataclasses import replace

import torch

from uavkernels.models.deploy.plan.lowering.rules import is_channels_last, rows_of
from uavkernels.models.deploy.plan.steps import (
    Convolution,
    Elementwise,
    Graph,
    KernelCall,
    Pool,
    Step,
)
from uavkernels.models.deploy.plan.views import Buffer, View, new_map

PIXELS_FIRST = (2, 3, 1)  # The order in which a copy walks through a channels-last map.


def convolve_before_enlarging(graph: Graph) -> None:
    """Turn each 1x1 `conv(cat(enlarge(a), b))` into `enlarge(conv_a(a)) + conv_b(b)`, in place."""
    readers = graph.count_readers()
    writers: dict[Buffer, list[Step]] = defaultdict(list)  # Of buffers that one step reads.
    for step in graph.steps:
        if readers[step.outputs[0].buffer] == 1:
            writers[step.outputs[0].buffer].append(step)
    changes: dict[Step, list[Step]] = {}
    for conv in graph.steps:
        if not (isinstance(conv, Convolution) and _is_pointwise(conv)):
            continue
        copies = writers[conv.input().buffer]
        if (halves := _joined_maps(conv.input(), copies)) is None:
            continue
        makers = writers[halves[0].buffer]
        if len(makers) == 1 and _enlarges(makers[0]) and makers[0].outputs[0].is_same(halves[0]):
            changes |= {step: [] for step in (*makers, *copies)}
            changes[conv] = _split(conv, makers[0], halves[1])
    graph.steps = [new for step in graph.steps for new in changes.get(step, [step])]


def _is_pointwise(conv: Convolution) -> bool:
    return (conv.weight.shape[2:], conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


def _enlarges(step: Step) -> bool:
    if isinstance(step, Pool):
        is_linear = all(last - first == 1 for first, last in step.rows + step.columns)
    else:
        is_linear = isinstance(step, KernelCall) and step.kernel == "bilinear"
    return is_linear and step.outputs[0].size > step.input().size


def _joined_maps(x: View, copies: list[Step]) -> list[View] | None:
    """Return the two maps whose channels these steps copy to make up x, if that is what they do."""
    if len(copies) != 2 or not x.is_whole():
        return None
    maps, start = [], 0
    for copy in copies:
        if not (isinstance(copy, Elementwise) and copy.is_copy and len(copy.input().shape) == 3):
            return None
        maps.append(copy.input().as_map())
        place = x.narrow(1, start, maps[-1].shape[1]).permute(PIXELS_FIRST)
        if place != copy.outputs[0] or not is_channels_last(maps[-1]):
            return None
        start += maps[-1].shape[1]
    return maps


def _split(conv: Convolution, enlarge: Step, other: View) -> list[Step]:
    a, channels = enlarge.input(), len(conv.weight)
    size = a.shape[2], a.shape[3]
    small, large = new_map(channels, *size), new_map(channels, *conv.out_size)
    small_rows, large_rows = (rows_of(x.permute(PIXELS_FIRST), channels) for x in (small, large))
    first, second = conv.weight[:, : a.shape[1]], conv.weight[:, a.shape[1] :]
    return [
        Convolution([small_rows], [a, None, None], first, torch.zeros_like(conv.bias), size),
        replace(enlarge, outputs=[large], inputs=[small]),
        replace(conv, inputs=[other, large_rows, None], weight=second),
    ]
