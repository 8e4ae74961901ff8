"""How `torch.vmap` runs a registered op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.torch_internals import tree_map


def run_for_each_item(
    op: Callable[..., Any], info: Any, mapped_axes: tuple[Any, ...], *arguments: Any
) -> tuple[Any, Any]:
    """Call the op once for each item, and return the stacked results with their mapped axes.

    Weights may be mapped as well as data, so the items cannot in general share one call.
    """
    count = info.batch_size
    # With no items, one call on zeros gives the results their shapes.
    results = [
        op(*tree_map(partial(_item, index), arguments, mapped_axes))
        for index in range(max(count, 1))
    ]
    stacked = tree_map(lambda *items: torch.stack(items)[:count], *results)
    return stacked, tree_map(lambda _: 0, stacked)


def _item(index: int, argument: Any, axis: int | None) -> Any:
    if not isinstance(argument, Tensor) or axis is None:
        return argument
    return argument.select(axis, index) if argument.shape[axis] else argument.sum(axis)
