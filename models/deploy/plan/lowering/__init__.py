"""Replaces PyTorch's ops with steps that our kernels run. Any other op stays as it is."""

from dataclasses import replace

import torch

from uavkernels.models.deploy.plan.lowering import convolutions, elementwise, own_ops, rows, windows
from uavkernels.models.deploy.plan.lowering.rules import Rule, UnsupportedError
from uavkernels.models.deploy.plan.steps import Graph, Step, TorchCall
from uavkernels.models.deploy.plan.views import Buffer, View

RULES: dict[str, Rule] = (
    convolutions.RULES | elementwise.RULES | own_ops.RULES | rows.RULES | windows.RULES
)
_FOR_ONE_MAP = {
    *windows.RULES,
    "aten.convolution.default",
    "aten.native_group_norm.default",
    "uavkernels.fft_channel_attention.default",
    "uavkernels.fused_conv2d.default",
}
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
    steps: list[Step] = []
    try:
        for part in _by_map(call):
            args, kwargs = part.bind(part.inputs)
            steps += RULES[name](part.outputs, *args, **kwargs)
    except UnsupportedError:
        return [call]
    # Rules leave out results that are seldom read, such as a pool's indices.
    written = {buffer for step in steps for buffer in step.writes()}
    return steps if read.intersection(call.writes()) <= written else [call]


def _by_map(call: TorchCall) -> list[TorchCall]:
    """Return a call for each map of a batch, such as a layer's windows, where kernels take one."""
    shape = call.outputs[0].shape
    is_mean = str(call.op) == "aten.mean.dim" and shape[2:] == (1, 1)
    if not (str(call.op) in _FOR_ONE_MAP or is_mean) or len(shape) != 4 or shape[0] == 1:
        return [call]
    if is_mean and call.input().shape[:2] != shape[:2]:
        return [call]

    def one(view: View, index: int) -> View:
        is_shared = view.is_constant or view.shape[0] != shape[0]
        return view if is_shared else view.narrow(0, index, 1)

    return [
        replace(
            call,
            outputs=[one(view, index) for view in call.outputs],
            inputs=[view and one(view, index) for view in call.inputs],
        )
        for index in range(shape[0])
    ]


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
