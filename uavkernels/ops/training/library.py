"""Registers the training kernels, so that profilers and dispatch modes see each as one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.buffers import View, vector_view

_library = torch.library.Library("uavkernels", "FRAGMENT")


def optional_vector(vector: Tensor | None) -> View:
    return None if vector is None else vector_view(vector)


def as_op(name: str, kernel: Callable[..., Any], changes: tuple[str, ...] = ()) -> Any:
    """Return the op `uavkernels::name`. `changes` names the arguments that it writes to."""
    _library.define(torch.library.infer_schema(kernel, mutates_args=changes, op_name=name))
    _library.impl(name, kernel, "CPU")
    return getattr(torch.ops.uavkernels, name).default
