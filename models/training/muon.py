"""Muon: momentum, with each weight matrix's update made nearly orthogonal.

torch's own takes only 2-D weights, one at a time, and iterates in bfloat16, which most CPUs
emulate slowly.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.torch_internals import lerp_each, scale_each, subtract_each
from uavkernels.ops.training import orthogonalise

MOMENTUM = 0.9
ADAM_UPDATE_RMS = 0.2  # Updates are scaled to this, so that AdamW's learning rate serves both.


def _inputs_last(weight: Tensor) -> Tensor:
    """In the order that a channels-last convolution's weight has in memory."""
    return weight.movedim(1, 3) if weight.dim() == 4 else weight


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    """One row for each output; stacked Q, K and V matrices count as one."""
    rows = weight.shape[0] if weight.dim() == 4 else math.prod(weight.shape[:-1])
    return rows, weight.numel() // rows


class Muon(torch.optim.Optimizer):
    """A step makes a few calls for each shape of matrix, and overwrites the gradients."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[_matrix_shape(weight)].append(weight)
            if by_shape:
                self._update(by_shape, group["lr"], group["weight_decay"])

    def _update(
        self, by_shape: dict[tuple[int, int], list[Tensor]], rate: float, decay: float
    ) -> None:
        weights = [weight for alike in by_shape.values() for weight in alike]
        directions = [_inputs_last(grad).flatten() for grad in self._advance_momentum(weights)]
        sizes = [len(alike) * math.prod(shape) for shape, alike in by_shape.items()]
        joined = zip(torch.cat(directions).split(sizes), by_shape, strict=True)
        stacks = orthogonalise([values.view(-1, *shape) for values, shape in joined])

        scale_each(stacks, [rate * ADAM_UPDATE_RMS * max(shape) ** 0.5 for shape in by_shape])
        targets = [_inputs_last(weight) for weight in weights]
        updates = [matrix for stack in stacks for matrix in stack.unbind()]
        scale_each(targets, [1 - rate * decay] * len(targets))
        subtract_each(targets, list(map(Tensor.view_as, updates, targets)))

    def _advance_momentum(self, weights: list[Any]) -> list[Tensor]:
        """Return Nesterov's look-ahead for each weight."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        grads = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        lerp_each(momenta, grads, 1 - MOMENTUM)
        lerp_each(grads, momenta, MOMENTUM)
        return grads
