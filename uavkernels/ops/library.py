"""Registers CPU kernels that are no public ops, so that profilers and dispatch modes see them."""

from collections.abc import Callable
from typing import Any

import torch

from uavkernels.ops.torch_internals import is_watched

_library = torch.library.Library("uavkernels", "FRAGMENT")


def as_op(name: str, kernel: Callable[..., Any], changes: tuple[str, ...] = ()) -> Any:
    """Return the kernel as `uavkernels::name`. `changes` names the arguments that it writes to."""
    _library.define(torch.library.infer_schema(kernel, mutates_args=changes, op_name=name))
    _library.impl(name, kernel, "CPU")
    op = getattr(torch.ops.uavkernels, name).default
    # Unless something watches, the way through torch's dispatcher would only cost time.
    return lambda *arguments: (op if is_watched() else kernel)(*arguments)
