"""Turns an op's name, a shape and options into a workload, or says what is wrong with them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from uavkernels.errors import InputError
from uavkernels.workloads import maps, tokens
from uavkernels.workloads.devices import Cpu
from uavkernels.workloads.workload import Workload

# The check holds float64 copies, each layout, gradients, and the rivals' intermediate results.
BYTES_FOR_A_NUMBER = 128


class Kind(NamedTuple):
    function: str
    make: Callable[..., Workload]
    axes: str
    usual_shape: tuple[int, ...]


KINDS = {
    "depthwise": Kind("multi_kernel_depthwise_conv2d", maps.depthwise, "B,C,H,W", (1, 384, 40, 40)),
    "fft-attention": Kind("fft_channel_attention", maps.fft_attention, "B,C,H,W", (1, 96, 80, 80)),
    "grid-sample": Kind("deformable_grid_sample", maps.grid_sample, "B,C,H,W", (1, 256, 80, 80)),
    "convolution": Kind("fused_conv2d", maps.convolution, "B,C,H,W", (1, 128, 40, 40)),
    "deformable-attention": Kind(
        "multi_scale_deformable_attention",
        tokens.deformable_attention,
        "B,Q,heads,D",
        (1, 300, 8, 32),
    ),
    "attention": Kind("multi_head_attention", tokens.attention, "B,N,heads,D", (1, 400, 32, 9)),
    "sliced-attention": Kind("sliced_attention", tokens.sliced_attention, "B,N,e", (1, 400, 288)),
    "sliced-linear": Kind("sliced_linear", tokens.sliced_linear, "B,N,e", (1, 400, 288)),
    "sliced-layer-norm": Kind(
        "sliced_layer_norm", tokens.sliced_layer_norm, "B,N,e", (1, 400, 288)
    ),
}


def find_kind(op: str) -> Kind:
    """Return the op of this short name, or of this function's name."""
    for name, kind in KINDS.items():
        if op.replace("_", "-") == name or op == kind.function:
            return kind
    raise InputError(f"there is no op {op!r}; the ops are {', '.join(KINDS)}")


def make_workload(op: str, shape: Sequence[int], options: dict[str, Any]) -> Workload:
    """Return the op's workload for a shape whose first size is the batch."""
    kind = find_kind(op)
    if len(shape) != len(kind.usual_shape):
        raise InputError(f"{op} takes a --shape of {kind.axes}, not {len(shape)} numbers")
    known = list(inspect.signature(kind.make).parameters)[1:]
    for name in options:
        if name not in known:
            takes = ", ".join(map(_flag, known))
            raise InputError(f"{op} takes no {_flag(name)}; its own options are {takes}")
    return kind.make(shape[1:], **options)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_size(workload: Workload, batch: int, bench: Cpu) -> None:
    """Refuse a workload that would not fit in memory, or whose rivals would run for too long."""
    needed = BYTES_FOR_A_NUMBER * (workload.shared_numbers + batch * workload.numbers)
    if needed > bench.memory:
        raise InputError(
            f"this shape is too large: checking it against float64 takes about {needed / 1e9:.3g} "
            f"GB, and {bench.device} has {bench.memory / 1e9:.3g} GB"
        )
    products = batch * workload.products
    if products > bench.most_products:
        raise InputError(
            f"this shape is too large: PyTorch needs {products:.2g} multiply-adds a call, "
            f"and the limit on {bench.device} is {bench.most_products:.0g}"
        )
