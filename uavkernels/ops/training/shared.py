"""What the kernels of the trained layers share."""

import torch
from torch import Tensor

from uavkernels.ops.buffers import View, vector_view


def optional_vector(vector: Tensor | None) -> View:
    return None if vector is None else vector_view(vector)


def refuse_second_derivative() -> None:
    """Raise if this backward pass is itself being recorded."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the training kernels have no second derivative; for create_graph=True, run the "
            'forward pass under uavkernels.backend("reference")'
        )
