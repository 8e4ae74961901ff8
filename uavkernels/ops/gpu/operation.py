"""A registered op as the GPU dispatcher sees it, and its formula in the place of its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.torch_internals import autograd_inside_op, tree_leaves, tree_map_only

Allocate = Callable[..., Tensor]  # Takes a shape.


def tensors_of(inputs: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, eq=False)
class Operation:
    """`gpu` is the op's module of that name, which has:

    - `BACKENDS`: those with kernels for it, in order of preference;
    - `forward(backend, *inputs)` and `backward(backend, grad, *inputs, *more)`;
    - `route(backend, *inputs)`: names what decides which compiled kernels such a call runs;
    - `probe(draw, *inputs)`: small inputs for a self-check that take the same route;
    - `examples(data, exact)`: calls along the main routes, made by those two allocators;
    - `statistics(*inputs)`, if the op has a second output: that output, by a formula.
    """

    name: str
    gpu: ModuleType
    formula: Callable[..., Tensor]
    fake_forward: Callable[..., Any]
    fake_backward: Callable[..., list[Tensor]] | None  # With None, the op has no backward pass.
    input_count: int

    # A compiled graph holds the op before any kernel has been checked. So the last fallback
    # runs inside the op, and gives its results the strides that the fakes promised.

    def formula_forward(self, *inputs: Any) -> Any:
        outputs = self.fake_forward(*inputs)
        result, *statistics = tensors_of([outputs])
        result.copy_(self.formula(*inputs))
        if statistics:
            statistics[0].copy_(self.gpu.statistics(*inputs))
        return outputs

    def formula_backward(self, grad: Tensor, *arguments: Any) -> list[Tensor]:
        with autograd_inside_op(), torch.enable_grad():
            inputs = arguments[: self.input_count]
            inputs = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(), inputs)
            gradients = torch.autograd.grad(self.formula(*inputs), tensors_of(inputs), grad)
        assert self.fake_backward is not None
        outputs = self.fake_backward(grad, *arguments)
        # Gradients that nobody wants are empty, or left off the end.
        for output, gradient in zip(outputs, gradients, strict=False):
            if output.numel():
                output.copy_(gradient)
        return outputs
