"""Muon: momentum, with each weight matrix's update made nearly orthogonal.

torch's own takes only 2-D weights and iterates in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAM_UPDATE_RMS = 0.2  # Updates are scaled to this, so that AdamW's learning rate serves both.


def orthogonalise(matrices: Tensor) -> Tensor:
    """Drives the singular values of (N, rows, columns) matrices towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _inputs_last(weight: Tensor) -> Tensor:
    """In the order that a channels-last convolution's weight has in memory."""
    return weight.movedim(1, 3) if weight.dim() == 4 else weight


def _as_matrix(weight: Tensor) -> Tensor:
    """One row for each output; stacked Q, K and V matrices count as one."""
    return _inputs_last(weight).flatten(1) if weight.dim() == 4 else weight.flatten(0, -2)


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    direction = _as_matrix(self._advance_momentum(weight, weight.grad))
                    by_shape[direction.shape].append((weight, direction))
            for shape, pairs in by_shape.items():
                rate = group["lr"] * ADAM_UPDATE_RMS * max(shape) ** 0.5
                updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
                for (weight, _), update in zip(pairs, updates, strict=True):
                    target = _inputs_last(weight).mul_(1 - group["lr"] * group["weight_decay"])
                    target.sub_(update.reshape(target.shape), alpha=rate)

    def _advance_momentum(self, weight: Tensor, grad: Tensor) -> Tensor:
        """Returns Nesterov's look-ahead."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return grad.lerp(state["momentum"].lerp_(grad, 1 - MOMENTUM), MOMENTUM)
