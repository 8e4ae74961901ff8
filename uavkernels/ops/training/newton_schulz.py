"""Newton-Schulz's iteration, by which Muon makes its updates nearly orthogonal.

Its steps multiply a matrix X by polynomials of X X'. Their product is found from that small square
alone, which saves arithmetic, and lets matrices of many shapes take their steps together.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uavkernels.ops import dispatch, extension
from uavkernels.ops.library import as_op

POLYNOMIAL = (3.4445, -4.7750, 2.0315)
STEPS = 5
LEAST_SQUARE = 1e-24  # It is added to a matrix's squared norm.
SIDE_STEP = 32  # Gram matrices are padded with zeros to a multiple of this, and so share batches.


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Drive the singular values of each stack of matrices (N, rows, columns) towards 1."""
    is_plain = all(stack.is_cpu and stack.dtype == torch.float32 for stack in stacks)
    if is_plain and dispatch.select(stacks[0], ()) == "cpu":
        return _op(list(stacks))
    with _exact_products():
        return _in_batches(stacks)


def _kernel(stacks: list[Tensor]) -> list[Tensor]:
    results = [stack.clone() for stack in stacks]
    views = [(own.data_ptr(), (1, *own.shape), (0, *own.stride())) for own in results]
    extension.kernels.newton_schulz(views, POLYNOMIAL, STEPS, LEAST_SQUARE, torch.get_num_threads())
    return results


_op = as_op("newton_schulz", _kernel)


def _in_batches(stacks: Sequence[Tensor]) -> list[Tensor]:
    wide = [stack.mT if _is_tall(stack) else stack for stack in stacks]
    by_side = defaultdict(list)
    for index, stack in enumerate(wide):
        by_side[math.ceil(stack.shape[1] / SIDE_STEP) * SIDE_STEP].append(index)

    results = list(stacks)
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
    a, b, c = POLYNOMIAL
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + LEAST_SQUARE
    grams, factors = grams / squared_norms, squared_norms.rsqrt()
    for step in range(STEPS):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        factors = polynomial.bmm(factors) if step else polynomial * factors
        if step < STEPS - 1:
            grams = polynomial.bmm(grams).bmm(polynomial.mT)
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
