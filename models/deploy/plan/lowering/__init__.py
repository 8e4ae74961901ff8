"""Replaces PyTorch's ops with steps that our kernels run. Any other op stays as it is."""

import torch

from uavkernels.models.deploy.plan.lowering import convolutions, elementwise, own_ops, rows, windows
from uavkernels.models.deploy.plan.lowering.rules import Rule, UnsupportedError
from uavkernels.models.deploy.plan.steps import Graph, Step, TorchCall
from uavkernels.models.deploy.plan.views import Buffer

RULES: dict[str, Rule] = (
    convolutions.RULES | elementwise.RULES | own_ops.RULES | rows.RULES | windows.RULES
)
_WITH_INDICES = {"aten.gather.default", "aten.index.Tensor"}


def lower(graph: Graph) -> None:
    """Rewrite the graph's steps in place."""
    read = set(graph.count_readers())
    steps: list[Step] = []
    for step in graph.steps:
        steps += _lowered(step, read) if isinstance(step, TorchCall) else [step]
    graph.steps = steps


def _lowered(call: TorchCall, read: set[Buffer]) -> list[Step]:
    name = str(call.op)
    if name not in RULES or not _suits_kernels(call):
        return [call]
    args, kwargs = call.bind(call.inputs)
    try:
        steps = RULES[name](call.outputs, *args, **kwargs)
    except UnsupportedError:
        return [call]
    # Rules leave out results that are seldom read, such as a pool's indices.
    written = {buffer for step in steps for buffer in step.writes()}
    return steps if read.intersection(call.writes()) <= written else [call]


def _suits_kernels(call: TorchCall) -> bool:
    """Return whether an op works on float32 tensors that are not empty."""
    name, out = str(call.op), call.outputs[0]
    inputs = [view for view in call.inputs if view]
    if name == "aten.cat.default":  # Its rule passes over empty parts.
        inputs = [view for view in inputs if view.size > 0]
    if name in _WITH_INDICES:
        inputs = inputs[:1]
    if any(view.size == 0 for view in (out, *inputs)):
        return False
    if name in elementwise.RULES:  # They convert constants, such as masks.
        inputs = [view for view in inputs if not view.is_constant]
    return all(view.buffer.dtype == torch.float32 for view in (out, *inputs))
