"""Turns each step into the arguments of its kernel, as csrc/cpu/kernels/steps.h lists them."""

from itertools import chain
from typing import Any

import torch

from uavkernels.models.deploy.plan.steps import (
    Convolution,
    Elementwise,
    KernelCall,
    Pixels,
    Pool,
    Step,
)
from uavkernels.models.deploy.plan.views import Buffer, View, collapse, view_of
from uavkernels.ops import buffers, extension

# Winograd's form pays for its transforms from these sizes on.
WINOGRAD_LEAST_INPUTS, WINOGRAD_LEAST_PIXELS = 8, 100
# Smaller steps end before a second thread has fetched their operands.
SHARED_LEAST_ELEMENTS, SHARED_LEAST_PRODUCTS = 4000, 100_000
LEAST_ROW = 4  # A shorter row leaves most of a vector empty, so vectors then run across the rows.


def as_kernel_call(step: Step) -> KernelCall:
    """Return the call that runs a step. A convolution's weights are packed here, once."""
    if isinstance(step, Convolution):
        return _convolution(step)
    if isinstance(step, Elementwise):
        out, a, b = collapse([step.outputs[0], step.input(0), step.input(1)])
        if len(out.shape) > 1 and out.shape[-1] < LEAST_ROW < out.shape[-2]:
            order = [*range(len(out.shape) - 2), -1, -2]
            out, a, b = (view.permute(order) for view in (out, a, b))
        return KernelCall([out], [a, b], "elementwise", [step.operation, step.activation])
    if isinstance(step, Pool):
        windows = chain(*step.rows, *step.columns)
        return KernelCall(step.outputs, step.inputs, "pool", [step.maximum, *windows])
    if isinstance(step, Pixels):
        return KernelCall(step.outputs, [view_of(step.table.contiguous())], "pixels", step.size)
    assert isinstance(step, KernelCall)
    return step


def _convolution(conv: Convolution) -> KernelCall:
    x, size = conv.input(), conv.weight.shape[2:]
    kernel = "small_depthwise" if conv.depthwise else "convolution"
    if (
        (size, conv.stride, conv.padding, conv.out_size) == ((3, 3), (1, 1), (1, 1), x.shape[2:])
        and conv.weight.shape[1] >= WINOGRAD_LEAST_INPUTS
        and conv.outputs[0].shape[0] >= WINOGRAD_LEAST_PIXELS
    ):
        kernel = "winograd"

    def pack(to: buffers.View) -> int:
        weight, bias = buffers.view(conv.weight), buffers.vector_view(conv.bias)
        return extension.kernels.pack_convolution(
            weight, bias, kernel == "winograd", to, torch.get_num_threads()
        )

    packed = torch.empty(pack(None), dtype=torch.float32, device="cpu")
    pack(buffers.vector_view(packed))
    settings = [*size, *conv.stride, *conv.padding, *conv.out_size, conv.activation]
    inputs = [x, view_of(packed), *conv.inputs[1:]]
    return KernelCall(conv.outputs, inputs, kernel, settings, [conv.scale, conv.shift])


def is_worth_sharing(step: Step) -> bool:
    """Return whether a step is large enough for several threads."""
    if isinstance(step, Convolution):
        products = step.outputs[0].shape[0] * step.weight.numel()
        if products >= SHARED_LEAST_PRODUCTS:
            return True
    if isinstance(step, KernelCall) and step.kernel.endswith("attention"):
        return True
    return any(view and view.size >= SHARED_LEAST_ELEMENTS for view in step.outputs + step.inputs)


def add_to(program: Any, call: KernelCall, offsets: dict[Buffer, int], shared: bool) -> None:
    """Append a call to a C++ program. The caller must keep the call's constants alive."""
    views = [*call.outputs, *call.inputs]
    places = [
        -1
        if view is None or view.is_constant
        else offsets[view.buffer] + view.offset * view.buffer.dtype.itemsize // 4
        for view in views
    ]
    operands = [view and _describe(view) for view in views]
    program.add(call.kernel, operands, places, [*map(int, call.integers)], call.reals, shared)


def _describe(view: View) -> buffers.View:
    added = 4 - len(view.shape)
    address = view.tensor().data_ptr() if view.is_constant else 0
    return address, (1,) * added + view.shape, (0,) * added + view.strides
