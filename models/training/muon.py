"""Muon: momentum, with each weight matrix's update made nearly orthogonal.

torch's own takes only 2-D weights, one at a time, and iterates in bfloat16, which most CPUs
emulate slowly.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops.torch_internals import lerp_each, scale_each, subtract_each

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAM_UPDATE_RMS = 0.2  # Updates are scaled to this, so that AdamW's learning rate serves both.
SIDE_STEP = 32  # Gram matrices are padded with zeros to a multiple of this, and so share batches.


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Drive the singular values of each stack of matrices (N, rows, columns) towards 1.

    Newton-Schulz's steps multiply a matrix X by polynomials of X X'. Their product is found from
    that small square alone, so matrices of many shapes take their steps together.
    """
    wide = [stack.mT if _is_tall(stack) else stack for stack in stacks]
    by_side = defaultdict(list)
    for index, stack in enumerate(wide):
        by_side[math.ceil(stack.shape[1] / SIDE_STEP) * SIDE_STEP].append(index)

    results = list(stacks)
    with _exact_products():
        for side, indices in by_side.items():
            counts = [len(wide[index]) for index in indices]
            grams = stacks[0].new_zeros(sum(counts), side, side)
            for index, gram in zip(indices, grams.split(counts), strict=True):
                x = wide[index]
                torch.bmm(x, x.mT, out=gram[:, : x.shape[1], : x.shape[1]])
            for index, padded in zip(indices, _factors(grams).split(counts), strict=True):
                x, rows = stacks[index], wide[index].shape[1]
                factor = padded[:, :rows, :rows]
                results[index] = x.bmm(factor.mT) if _is_tall(x) else factor.bmm(x)
    return results


def _is_tall(stack: Tensor) -> bool:
    return stack.shape[1] > stack.shape[2]


def _factors(grams: Tensor) -> Tensor:
    """Return for each X X' the matrix whose product with X is nearly orthogonal."""
    a, b, c = NEWTON_SCHULZ
    norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].sqrt() + 1e-12
    grams = grams / norms.square()
    factors = 1 / norms
    for step in range(NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        factors = polynomial.bmm(factors) if step else polynomial * factors
        if step < NEWTON_SCHULZ_STEPS - 1:
            grams = polynomial.bmm(grams).bmm(polynomial)
    return factors


@contextmanager
def _exact_products() -> Iterator[None]:
    """Forbid TF32 and bfloat16, whose rounding gives X X' negative eigenvalues that blow up."""
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    earlier = [backend.matmul.fp32_precision for backend in backends]
    for backend in backends:
        backend.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, earlier, strict=True):
            backend.matmul.fp32_precision = precision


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
