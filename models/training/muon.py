"""Muon: momentum, with each weight matrix's update made nearly orthogonal.

torch's own takes only 2-D weights, one at a time, and iterates in bfloat16, which most CPUs
emulate slowly.
"""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from uavkernels.models.deploy.capturing import capture
from uavkernels.ops.torch_internals import copy_each, lerp_each, scale_each, subtract_each
from uavkernels.ops.training import orthogonalise

MOMENTUM = 0.9
ADAM_UPDATE_RMS = 0.2  # Updates are scaled to this, so that AdamW's learning rate serves both.


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    """One row for each output; stacked Q, K and V matrices count as one."""
    rows = weight.shape[0] if weight.dim() == 4 else math.prod(weight.shape[:-1])
    return rows, weight.numel() // rows


def _in_shape_of(weight: Tensor, matrix: Tensor) -> Tensor:
    """Return a view of a matrix. For a convolution it is channels-last, as the weight is."""
    if weight.dim() != 4:
        return matrix.view_as(weight)
    return matrix.view_as(weight.movedim(1, 3)).movedim(3, 1)


class _Stacks:
    """Room for the weights' updates, as one stack for each shape of matrix.

    It is kept from step to step, because making the `views` takes longer than the arithmetic.
    """

    def __init__(self, weights: list[Tensor], cuda_graph: bool) -> None:
        self._may_record = cuda_graph
        self._graph: torch.cuda.CUDAGraph | None = None
        shapes = [_matrix_shape(weight) for weight in weights]
        stacks = {
            shape: weights[0].new_empty(count, *shape) for shape, count in Counter(shapes).items()
        }
        matrices = {shape: iter(stack) for shape, stack in stacks.items()}
        self.ids = list(map(id, weights))
        self.stacks = list(stacks.values())
        self.views = [  # One for each weight, in its shape.
            _in_shape_of(weight, next(matrices[shape]))
            for weight, shape in zip(weights, shapes, strict=True)
        ]

    def orthogonalise(self) -> None:
        """Make each update nearly orthogonal. That takes a GPU some hundred small kernels."""
        if self._graph is not None:
            self._graph.replay()
            return
        copy_each(self.stacks, orthogonalise(self.stacks))
        if self._may_record:
            with capture(torch.cuda.Stream(self.stacks[0].device), None) as graph:
                copy_each(self.stacks, orthogonalise(self.stacks))
            self._graph = graph


class Muon(torch.optim.Optimizer):
    """A step makes a few calls for each shape of matrix, and overwrites the gradients.

    `cuda_graph` is for weights on a GPU, of which the same ones have gradients at each step.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, cuda_graph: bool = False) -> None:
        super().__init__(groups, {"lr": lr})
        self._cuda_graph = cuda_graph
        self._rooms: dict[int, _Stacks] = {}  # By group.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for index, group in enumerate(self.param_groups):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            if index not in self._rooms or self._rooms[index].ids != list(map(id, weights)):
                self._rooms[index] = _Stacks(weights, self._cuda_graph)
            self._update(weights, self._rooms[index], group["lr"], group["weight_decay"])

    def _update(self, weights: list[Tensor], room: _Stacks, rate: float, decay: float) -> None:
        copy_each(room.views, self._advance_momentum(weights))
        room.orthogonalise()
        sides = [max(stack.shape[1:]) for stack in room.stacks]
        scale_each(room.stacks, [rate * ADAM_UPDATE_RMS * side**0.5 for side in sides])
        scale_each(weights, [1 - rate * decay] * len(weights))
        subtract_each(weights, room.views)

    def _advance_momentum(self, weights: list[Any]) -> list[Tensor]:
        """Return Nesterov's look-ahead for each weight."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["momentum"] = torch.zeros_like(weight)
        grads = [weight.grad for weight in weights]
        momenta = [state["momentum"] for state in states]
        lerp_each(momenta, grads, 1 - MOMENTUM)
        lerp_each(grads, momenta, MOMENTUM)
        return grads
