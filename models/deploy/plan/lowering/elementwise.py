"""Rules for arithmetic, activations and copies."""

from functools import partial
from typing import Any

from uavkernels.models.deploy.plan.lowering.rules import (
    Rule,
    apply,
    constant,
    is_channels_last,
    require,
    vector,
)
from uavkernels.models.deploy.plan.steps import Activation, Operation, Pad, Step
from uavkernels.models.deploy.plan.views import Buffer, View, view_of


def _temporary_like(view: View) -> View:
    return view._replace(buffer=Buffer(view.buffer.size))


def _binary(
    operation: Operation, outputs: list[View], a: View | float, b: View | float, alpha: float = 1
) -> list[Step]:
    require(alpha == 1)
    return [apply(outputs[0], a, b, operation)]


def _subtract_from(outputs: list[View], a: View, b: float, alpha: float = 1) -> list[Step]:
    return _binary(Operation.SUBTRACT, outputs, b, a, alpha)


def _activate(
    activation: Activation, outputs: list[View], x: View, approximate: str = "none"
) -> list[Step]:
    require(approximate == "none")
    return [apply(outputs[0], x, activation=activation)]


def _clamp(
    outputs: list[View],
    x: View,
    low: float | None = None,
    high: float | None = None,
    activation: Activation = Activation.NONE,
) -> list[Step]:
    raised = _temporary_like(outputs[0])
    low, high = -float("inf") if low is None else low, float("inf") if high is None else high
    return [
        apply(raised, x, low, Operation.MAXIMUM),
        apply(outputs[0], raised, high, Operation.MINIMUM, activation),
    ]


def _logit(outputs: list[View], x: View, eps: float | None = None) -> list[Step]:
    return _clamp(outputs, x, eps, None if eps is None else 1 - eps, Activation.LOGIT)


def _batch_norm(
    outputs: list[View],
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View,
    variance: View,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Step]:
    require(not training)
    channels, trailing = x.shape[1], [1] * (len(x.shape) - 2)
    scale = vector(weight, channels, 1) * (constant(variance) + eps).rsqrt()
    shift = vector(bias, channels, 0) - constant(mean) * scale
    scaled = _temporary_like(outputs[0])
    return [
        apply(scaled, x, view_of(scale.view(-1, *trailing)), Operation.MULTIPLY),
        apply(outputs[0], scaled, view_of(shift.view(-1, *trailing)), Operation.ADD),
    ]


def _clone(outputs: list[View], x: View, memory_format: Any = None) -> list[Step]:
    return [apply(outputs[0], x)]


def _cat(outputs: list[View], parts: list[View], dim: int = 0) -> list[Step]:
    # Parts that were cut from one tensor, and are still neighbours, move as one.
    runs: list[View] = []
    for part in parts:
        if part.size == 0:
            continue
        if runs and part == runs[-1].narrow(dim, runs[-1].shape[dim], part.shape[dim]):
            runs[-1] = runs[-1].narrow(dim, 0, runs[-1].shape[dim] + part.shape[dim])
        else:
            runs.append(part)
    steps, start = [], 0
    for run in runs:
        steps.append(apply(outputs[0].narrow(dim, start, run.shape[dim]), run))
        start += run.shape[dim]
    return steps


def _stack(outputs: list[View], parts: list[View], dim: int = 0) -> list[Step]:
    axes = list(range(len(outputs[0].shape)))
    del axes[dim]
    return [apply(outputs[0].narrow(dim, i, 1).permute(axes), part) for i, part in enumerate(parts)]


def _pad(outputs: list[View], x: View, sides: list[int], value: float = 0) -> list[Step]:
    require(len(sides) == 4 and len(x.shape) == 4)
    left, right, top, bottom = sides
    for axis, before, after in ((2, top, bottom), (3, left, right)):  # Negative padding cuts.
        x = x.narrow(axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    require(min(x.shape) > 0 and is_channels_last(x) and is_channels_last(outputs[0]))
    return [Pad(outputs, [x], (max(top, 0), max(left, 0)), value)]


RULES: dict[str, Rule] = {
    "aten.add.Tensor": partial(_binary, Operation.ADD),
    "aten.sub.Tensor": partial(_binary, Operation.SUBTRACT),
    "aten.mul.Tensor": partial(_binary, Operation.MULTIPLY),
    "aten.div.Tensor": partial(_binary, Operation.DIVIDE),
    "aten.maximum.default": partial(_binary, Operation.MAXIMUM),
    "aten.rsub.Scalar": _subtract_from,
    "aten.relu.default": partial(_activate, Activation.RELU),
    "aten.silu.default": partial(_activate, Activation.SILU),
    "aten.gelu.default": partial(_activate, Activation.GELU),
    "aten.sigmoid.default": partial(_activate, Activation.SIGMOID),
    "aten.tanh.default": partial(_activate, Activation.TANH),
    "aten.logit.default": _logit,
    "aten.clamp.default": _clamp,
    "aten.native_batch_norm.default": _batch_norm,
    "aten.clone.default": _clone,
    "aten.cat.default": _cat,
    "aten.stack.default": _stack,
    "aten.constant_pad_nd.default": _pad,
}
