"""Flash-style attention in Triton.

A head is padded to a power of two in registers alone. One that is too wide for that is taken in
chunks: each program sums the scores over all chunks, and writes one chunk of the result.
The backward has one kernel for the queries and one for the keys, so it needs no atomics.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uavkernels.ops.gpu.matrices import (
    ceil_div,
    check_rows,
    power_of_two,
    token_matrix,
    vector_width,
)
from uavkernels.ops.gpu.precision import full_dot_precision
from uavkernels.ops.gpu.triton_launch import Tiles, aligned, kernel, launch

LOG2_E = tl.constexpr(math.log2(math.e))
# By the size of an element. Wider heads are taken in chunks of this width.
WIDEST_WHOLE_HEAD = {2: 128, 4: 64}


def _tiles(*sizes: tuple[int, int, int, int]) -> list[Tiles]:
    """List the tiles. A program owns OWN queries or keys, and visits OTHERS at a time."""
    names = ("OWN", "OTHERS", "num_warps", "num_stages")
    return [dict(zip(names, size, strict=True)) for size in sizes]


# By the size of an element, then for heads up to 32 wide and for wider ones.
_FORWARD_TILES = {
    (2, False): _tiles((64, 64, 4, 3), (128, 64, 4, 3)),
    (2, True): _tiles((64, 32, 4, 2), (64, 64, 4, 3), (128, 64, 8, 2)),
    (4, False): _tiles((64, 32, 4, 2), (128, 64, 8, 2)),
    (4, True): _tiles((16, 16, 4, 1), (64, 32, 4, 1)),
}
_BACKWARD_TILES = {
    (2, False): _tiles((64, 32, 4, 3), (128, 32, 4, 3)),
    (2, True): _tiles((32, 32, 4, 2), (64, 32, 4, 2), (64, 64, 4, 3)),
    (4, False): _tiles((16, 16, 4, 1), (64, 16, 4, 2), (64, 32, 4, 2)),
    (4, True): _tiles((16, 16, 4, 1), (32, 16, 8, 1)),
}


@triton.jit
def _place(count: tl.tensor, heads: tl.tensor, chunks: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    """Return this program's batch index, head, tokens and chunk."""
    program, blocks = tl.program_id(0), tl.cdiv(count, OWN)
    rest = program // chunks // blocks
    tokens = program // chunks % blocks * OWN + tl.arange(0, OWN)
    return (rest // heads).to(tl.int64), rest % heads, tokens, program % chunks


@triton.jit
def _head(
    data: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    width: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Describe one head of one batch element, as `_load` and `_store` take it."""
    stride, width = aligned(stride, VECTOR), aligned(width, VECTOR)
    return data + index * count * stride + head * width, stride, count, width


@triton.jit
def _addresses(
    head: tl.tuple, tokens: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    data, stride, count, width = head
    channel = first + tl.arange(0, WIDTH)[None, :]
    mask = (tokens[:, None] < count) & (channel < width)
    return data + tokens[:, None].to(tl.int64) * stride + channel, mask


@triton.jit
def _load(head: tl.tuple, tokens: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    pointers, mask = _addresses(head, tokens, first, WIDTH)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store(head: tl.tuple, tokens: tl.tensor, first: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = _addresses(head, tokens, first, tile.shape[1])
    tl.store(pointers, tile, mask)


@triton.jit
def _products(
    left: tl.tuple,
    right: tl.tuple,
    CHUNKED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Multiply each left token by each right one. A side is a head, its tokens and a chunk."""
    if CHUNKED:
        DEPTH: tl.constexpr = 16 if left[2].dtype == tl.float32 else 64  # Of each step.
        total = tl.zeros((left[1].shape[0], right[1].shape[0]), tl.float32)
        for first in range(0, left[0][3], DEPTH):
            a, b = _load(left[0], left[1], first, DEPTH), _load(right[0], right[1], first, DEPTH)
            total = tl.dot(a, b.T, total, input_precision=PRECISION)
    else:
        total = tl.dot(left[2], right[2].T, input_precision=PRECISION)
    return total


@triton.jit
def _side(head: tl.tuple, tokens: tl.tensor, chunk: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return head, tokens, _load(head, tokens, chunk * WIDTH, WIDTH)


@kernel
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    softmax: tl.tensor,
    query_stride: tl.int64,
    key_stride: tl.int64,
    value_stride: tl.int64,
    queries: int,
    keys: int,
    heads: int,
    width: int,
    value_width: int,
    scale: float,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CHUNKED: tl.constexpr,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    chunks = tl.cdiv(value_width, VALUE_WIDTH) if CHUNKED else 1
    index, head, own, chunk = _place(queries, heads, chunks, OWN)
    q = _side(_head(query, query_stride, index, queries, head, width, VECTOR), own, chunk, WIDTH)
    all_keys = _head(key, key_stride, index, keys, head, width, VECTOR)
    all_values = _head(value, value_stride, index, keys, head, value_width, VECTOR)

    peak = tl.full((OWN,), -float("inf"), tl.float32)
    mass = tl.zeros((OWN,), tl.float32)
    total = tl.zeros((OWN, VALUE_WIDTH), tl.float32)
    for start in range(0, keys, OTHERS):
        others = start + tl.arange(0, OTHERS)
        scores = _products(q, _side(all_keys, others, chunk, WIDTH), CHUNKED, PRECISION)
        scores = scores * (scale * LOG2_E) + tl.where(others < keys, 0, -float("inf"))[None, :]
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(shares, 1)
        v = _load(all_values, others, chunk * VALUE_WIDTH, VALUE_WIDTH)
        total = tl.dot(shares.to(v.dtype), v, total * fade[:, None], input_precision=PRECISION)

    outputs = _head(out, heads * value_width, index, queries, head, value_width, VECTOR)
    _store(outputs, own, chunk * VALUE_WIDTH, total * (1 / mass)[:, None])
    softmax += 2 * ((index * heads + head) * queries + own)
    tl.store(softmax, peak, (own < queries) & (chunk == 0))
    tl.store(softmax + 1, 1 / mass, (own < queries) & (chunk == 0))


@kernel
def _differentiate_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    softmax: tl.tensor,
    baselines: tl.tensor,
    out: tl.tensor,
    grad_query: tl.tensor,
    query_stride: tl.int64,
    key_stride: tl.int64,
    value_stride: tl.int64,
    grad_stride: tl.int64,
    queries: int,
    keys: int,
    heads: int,
    width: int,
    value_width: int,
    scale: float,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CHUNKED: tl.constexpr,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Write the queries' gradient, and into `baselines` each output times its gradient."""
    index, head, own, chunk = _place(queries, heads, tl.cdiv(width, WIDTH) if CHUNKED else 1, OWN)
    q = _side(_head(query, query_stride, index, queries, head, width, VECTOR), own, chunk, WIDTH)
    upstream = _head(grad, grad_stride, index, queries, head, value_width, VECTOR)
    g = _side(upstream, own, chunk, VALUE_WIDTH)
    all_keys = _head(key, key_stride, index, keys, head, width, VECTOR)
    all_values = _head(value, value_stride, index, keys, head, value_width, VECTOR)
    outputs = _head(out, heads * value_width, index, queries, head, value_width, VECTOR)

    # By the same product as the terms it is taken from, so that their rounding errors cancel.
    baseline = tl.zeros((OWN,), tl.float32)
    for start in range(0, OWN, OTHERS):
        others = tl.min(own) + start + tl.arange(0, OTHERS)
        pairs = _products(g, _side(outputs, others, chunk, VALUE_WIDTH), CHUNKED, PRECISION)
        baseline += tl.sum(tl.where(own[:, None] == others[None, :], pairs, 0), 1)
    row = (index * heads + head) * queries + own
    tl.store(baselines + row, baseline, (own < queries) & (chunk == 0))
    peak = tl.load(softmax + 2 * row, own < queries, 0)[:, None]
    inverse_mass = tl.load(softmax + 2 * row + 1, own < queries, 0)[:, None]

    total = tl.zeros((OWN, WIDTH), tl.float32)
    for start in range(0, keys, OTHERS):
        others = start + tl.arange(0, OTHERS)
        k = _side(all_keys, others, chunk, WIDTH)
        scores = _products(q, k, CHUNKED, PRECISION) * (scale * LOG2_E)
        scores += tl.where(others < keys, 0, -float("inf"))[None, :]
        by_share = _products(g, _side(all_values, others, chunk, VALUE_WIDTH), CHUNKED, PRECISION)
        by_score = tl.exp2(scores - peak) * inverse_mass * (by_share - baseline[:, None])
        total = tl.dot(by_score.to(k[2].dtype), k[2], total, input_precision=PRECISION)
    result = _head(grad_query, heads * width, index, queries, head, width, VECTOR)
    _store(result, own, chunk * WIDTH, total * scale)


@kernel
def _differentiate_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    softmax: tl.tensor,
    baselines: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    query_stride: tl.int64,
    key_stride: tl.int64,
    value_stride: tl.int64,
    grad_stride: tl.int64,
    queries: int,
    keys: int,
    heads: int,
    width: int,
    value_width: int,
    scale: float,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CHUNKED: tl.constexpr,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    chunks = tl.cdiv(tl.maximum(width, value_width), WIDTH) if CHUNKED else 1
    index, head, own, chunk = _place(keys, heads, chunks, OWN)
    k = _side(_head(key, key_stride, index, keys, head, width, VECTOR), own, chunk, WIDTH)
    all_values = _head(value, value_stride, index, keys, head, value_width, VECTOR)
    v = _side(all_values, own, chunk, VALUE_WIDTH)
    all_queries = _head(query, query_stride, index, queries, head, width, VECTOR)
    upstream = _head(grad, grad_stride, index, queries, head, value_width, VECTOR)

    by_key = tl.zeros((OWN, WIDTH), tl.float32)
    by_value = tl.zeros((OWN, VALUE_WIDTH), tl.float32)
    for start in range(0, queries, OTHERS):
        others = start + tl.arange(0, OTHERS)
        q, g = _side(all_queries, others, chunk, WIDTH), _side(upstream, others, chunk, VALUE_WIDTH)
        row = (index * heads + head) * queries + others
        peak = tl.load(softmax + 2 * row, others < queries, 0)[None, :]
        inverse_mass = tl.load(softmax + 2 * row + 1, others < queries, 0)[None, :]
        baseline = tl.load(baselines + row, others < queries, 0)[None, :]
        scores = _products(k, q, CHUNKED, PRECISION) * (scale * LOG2_E)
        scores += tl.where(own < keys, 0, -float("inf"))[:, None]
        shares = tl.exp2(scores - peak) * inverse_mass
        by_score = shares * (_products(v, g, CHUNKED, PRECISION) - baseline)
        by_value = tl.dot(shares.to(g[2].dtype), g[2], by_value, input_precision=PRECISION)
        by_key = tl.dot(by_score.to(q[2].dtype), q[2], by_key, input_precision=PRECISION)
    result = _head(grad_key, heads * width, index, keys, head, width, VECTOR)
    _store(result, own, chunk * WIDTH, by_key * scale)
    result = _head(grad_value, heads * value_width, index, keys, head, value_width, VECTOR)
    _store(result, own, chunk * VALUE_WIDTH, by_value)


class _Call:
    """What the three kernels' launches share."""

    def __init__(
        self, scale: float, query: Tensor, key: Tensor, value: Tensor, *more: Tensor
    ) -> None:
        self.batch, self.queries, self.heads, self.width = query.shape
        self.keys, self.value_width = key.shape[1], value.shape[3]
        check_rows(self.batch * self.heads * max(self.queries, self.keys))
        self.inputs = [token_matrix(tensor) for tensor in (query, key, value, *more)]
        self.numbers = (
            *(matrix.stride(0) for matrix in self.inputs),
            *(self.queries, self.keys, self.heads, self.width, self.value_width, float(scale)),
        )
        widest = max(self.width, self.value_width)
        self.chunk = WIDEST_WHOLE_HEAD[query.itemsize]
        chunked = widest > self.chunk
        self.kind = query.itemsize, widest > 32
        self.constants: dict[str, Any] = {
            "WIDTH": self.chunk if chunked else max(16, power_of_two(self.width)),
            "VALUE_WIDTH": self.chunk if chunked else max(16, power_of_two(self.value_width)),
            "CHUNKED": chunked,
            "VECTOR": vector_width(math.gcd(self.width, self.value_width), *self.inputs),
            "PRECISION": full_dot_precision(query.dtype),
        }
        if query.itemsize == 4:  # Else the assembler spills a few registers to fit more programs.
            self.constants["maxnreg"] = 255

    def launch(
        self, function: Any, tiles: list[Tiles], tokens: int, width: int, *tensors: Tensor
    ) -> None:
        """Run a kernel whose programs share out these tokens, and the chunks of this width."""
        each = self.batch * self.heads * ceil_div(width, self.chunk)
        launch(
            function,
            tiles,
            lambda tile: each * ceil_div(tokens, tile["OWN"]),
            *(*self.inputs, *tensors, *self.numbers),
            **self.constants,
        )


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, out: Tensor, softmax: Tensor
) -> None:
    call = _Call(scale, query, key, value)
    call.launch(_attend, _FORWARD_TILES[call.kind], call.queries, call.value_width, out, softmax)


def differentiate(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    out: Tensor,
    softmax: Tensor,
    grads: list[Tensor],
) -> None:
    call = _Call(scale, query, key, value, grad)
    tiles, widest = _BACKWARD_TILES[call.kind], max(call.width, call.value_width)
    rows = softmax, softmax.new_empty(softmax.shape[:3], dtype=torch.float32)
    call.launch(_differentiate_queries, tiles, call.queries, call.width, *rows, out, grads[0])
    call.launch(_differentiate_keys, tiles, call.keys, widest, *rows, *grads[1:])
