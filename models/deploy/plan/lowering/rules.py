"""What the rules share. A rule takes an op's outputs and then its arguments, and returns steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uavkernels.models.deploy.plan.steps import Activation, Elementwise, Operation, Pair, Step
from uavkernels.models.deploy.plan.views import View, collapse, new_map, view_of

Rule = Callable[..., list[Step]]
MOST_AXES = 4


class UnsupportedError(Exception):
    """No kernel takes these arguments, so the op is left to PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def pair(values: Sequence[int]) -> Pair:
    return values[0], values[-1]


def constant(view: View) -> Tensor:
    require(view.is_constant)
    return view.tensor().float()


def vector(view: View | None, length: int, default: float) -> Tensor:
    """Return a constant's values in one row, or a row of `default` if it is absent."""
    if view is None:
        return torch.full((length,), default, dtype=torch.float32, device="cpu")
    return constant(view).flatten().contiguous()


def rows_of(view: View, length: int) -> View:
    rows = view.as_rows(length)
    if rows is None:
        raise UnsupportedError
    return rows


def is_channels_last(view: View) -> bool:
    return len(view.shape) == 4 and view.shape[0] == 1 and 1 in (view.strides[1], view.shape[1])


def on_channels_last(out: View, x: View, make: Callable[[View, View], Step]) -> list[Step]:
    """Return the step `make(out, x)`, with copies around it for maps of another layout."""
    require(len(x.shape) == 4 and x.shape[0] == 1)

    def usable(view: View) -> View:
        return view if is_channels_last(view) else new_map(*view.shape[1:])

    source, target = usable(x), usable(out)
    before = [] if source is x else [apply(source, x)]
    after = [] if target is out else [apply(out, target)]
    return [*before, make(target, source), *after]


def apply(
    out: View,
    a: View | float,
    b: View | float = 0.0,
    operation: Operation = Operation.COPY,
    activation: Activation = Activation.NONE,
) -> Step:
    """Return the step `out = activation(operation(a, b))`, which by default is a copy."""

    def broadcast(operand: View | float) -> View:
        if not isinstance(operand, View):
            operand = view_of(torch.tensor(operand, dtype=torch.float32, device="cpu"))
        elif operand.is_constant:
            operand = view_of(operand.tensor().float())
        return operand.expand(out.shape)

    order = out.memory_order()
    views = [view.permute(order) for view in (out, broadcast(a), broadcast(b))]
    if len(order) > MOST_AXES:
        views = collapse(views)
        require(len(views[0].shape) <= MOST_AXES)
    return Elementwise(views[:1], [*views[1:]], operation, activation)
