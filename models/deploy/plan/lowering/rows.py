"""Rules for norms, reductions and selections."""

import torch

from uavkernels.models.deploy.plan.lowering.rules import (
    Rule,
    on_channels_last,
    require,
    rows_of,
    vector,
)
from uavkernels.models.deploy.plan.lowering.windows import adaptive_pool
from uavkernels.models.deploy.plan.steps import KernelCall, Step
from uavkernels.models.deploy.plan.views import View, view_of


def _along_last(x: View, dims: list[int] | None) -> View:
    require(x.shape and dims in ([-1], [len(x.shape) - 1]))
    return rows_of(x, x.shape[-1])


def _affine(weight: View | None, bias: View | None, length: int) -> list[View]:
    return [view_of(vector(weight, length, 1)), view_of(vector(bias, length, 0))]


def _layer_norm(
    outputs: list[View],
    x: View,
    shape: list[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> list[Step]:
    require(len(shape) == 1)
    out, x = rows_of(outputs[0], shape[0]), rows_of(x, shape[0])
    return [KernelCall([out], [x, *_affine(weight, bias, shape[0])], "layer_norm", (), [eps])]


def _group_norm(
    outputs: list[View],
    x: View,
    weight: View | None,
    bias: View | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Step]:
    affine = _affine(weight, bias, channels)
    return on_channels_last(
        outputs[0], x, lambda out, x: KernelCall([out], [x, *affine], "group_norm", [groups], [eps])
    )


def _softmax(outputs: list[View], x: View, dim: int, half_to_float: bool) -> list[Step]:
    return [KernelCall([_along_last(outputs[0], [dim])], [_along_last(x, [dim])], "softmax")]


def _reduce(
    kernel: str, out: View, x: View, dims: list[int] | None, factor: float = 1.0
) -> list[Step]:
    return [KernelCall([rows_of(out, 1)], [_along_last(x, dims)], kernel, (), [factor])]


def _sum(
    outputs: list[View], x: View, dims: list[int] | None, keep: bool = False, dtype: object = None
) -> list[Step]:
    return _reduce("row_sum", outputs[0], x, dims)


def _mean(
    outputs: list[View], x: View, dims: list[int] | None, keep: bool = False, dtype: object = None
) -> list[Step]:
    if keep and len(x.shape) == 4 and {dim % 4 for dim in dims or []} == {2, 3}:
        return adaptive_pool(outputs, x)
    return _reduce("row_sum", outputs[0], x, dims, outputs[0].size / x.size)


def _maximum(
    outputs: list[View], x: View, dims: list[int] | None = None, keep: bool = False
) -> list[Step]:
    return _reduce("row_maximum", outputs[0], x, dims)


def _top_k(
    outputs: list[View], x: View, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Step]:
    values, indices = (rows_of(view, k) for view in outputs)
    require(largest and ordered and indices.strides[0] == k)
    return [KernelCall([values, indices], [_along_last(x, [dim])], "top_k")]


def _take_rows(out: View, x: View, indices: View) -> list[Step]:
    require(indices.buffer.dtype == torch.int64)
    length = x.shape[-1]
    inputs: list[View | None] = [rows_of(x, length), rows_of(indices, indices.size)]
    return [KernelCall([rows_of(out, length)], inputs, "take_rows")]


def _gather(
    outputs: list[View], x: View, dim: int, index: View, sparse_grad: bool = False
) -> list[Step]:
    require(len(x.shape) == 3 and x.shape[0] == 1 and dim == 1 and index.shape[2] == x.shape[2])
    require(index.strides[2] == 0 or index.shape[2] == 1)
    return _take_rows(outputs[0], x, index.narrow(2, 0, 1))


def _index(outputs: list[View], x: View, indices: list[View]) -> list[Step]:
    require(len(x.shape) == 2 and len(indices) == 1)
    return _take_rows(outputs[0], x, indices[0])


RULES: dict[str, Rule] = {
    "aten.native_layer_norm.default": _layer_norm,
    "aten.native_group_norm.default": _group_norm,
    "aten._softmax.default": _softmax,
    "aten.sum.dim_IntList": _sum,
    "aten.mean.dim": _mean,
    "aten.amax.default": _maximum,
    "aten.topk.default": _top_k,
    "aten.gather.default": _gather,
    "aten.index.Tensor": _index,
}
