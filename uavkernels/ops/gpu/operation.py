"""A registered op as the GPU dispatcher sees it, and its formula in the place of its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_of(inputs: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, eq=False)
class Operation:
    """`gpu` is the op's module of that name, which has:

    - `BACKENDS`: those with kernels for it, fastest first;
    - `forward(backend, *inputs)` and `backward(backend, grad, *inputs, *more)`;
    - `route(backend, *inputs)`: a name for the set of kernels that such a call runs;
    - `probes(draw, dtype)`: small inputs that between them take every route.
    """

    name: str
    gpu: ModuleType
    formula: Callable[..., Tensor]
    fakes: tuple[Callable[..., Any], Callable[..., list[Tensor]]]
    input_count: int

    # A compiled graph holds the op before any kernel has been checked. So the last fallback
    # runs inside the op, and gives its results the strides that the fakes promised.

    def formula_forward(self, *inputs: Any) -> Any:
        outputs = self.fakes[0](*inputs)
        result, *for_the_kernels = tensors_of([outputs])
        result.copy_(self.formula(*inputs))
        for unused in for_the_kernels:
            unused.fill_(torch.nan)
        return outputs

    def formula_backward(self, grad: Tensor, *arguments: Any) -> list[Tensor]:
        inputs = arguments[: self.input_count]

        def of_tensors(*tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            return self.formula(*tree_map_only(Tensor, lambda _: next(remaining), inputs))

        gradients = torch.func.vjp(of_tensors, *tensors_of(inputs))[1](grad)
        outputs = self.fakes[1](grad, *arguments)
        # Gradients that nobody wants are empty, or left off the end.
        for output, gradient in zip(outputs, gradients, strict=False):
            if output.numel():
                output.copy_(gradient)
        return outputs
