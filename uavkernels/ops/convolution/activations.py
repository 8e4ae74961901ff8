"""The activations that kernels apply to their own results."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

# A kernel takes an activation's place in this table, which is the order of csrc/cpu/kernels.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
}
NAMES = list(ACTIVATIONS)
