"""`uavkernels bench`. It imports torch only when it runs."""

import dataclasses
import json
import re
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from uavkernels.cli.arguments import AsJson, Device
from uavkernels.cli.printing import console, say, table
from uavkernels.errors import InputError

if TYPE_CHECKING:
    from uavkernels.workloads.measuring import Result

MOST_ENTRIES = 16
OPS_HELP = (
    "depthwise, fft-attention, grid-sample, convolution, deformable-attention, attention, "
    "sliced-attention, sliced-linear or sliced-layer-norm."
)
SHAPE_HELP = "B,C,H,W for a map, B,N,heads,D for attention, and B,N,e for a sliced op."
_NUMBER = r"\s*([1-9][0-9]{0,8})\s*"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Layout(StrEnum):
    channels_last = "channels-last"
    contiguous = "contiguous"


def _text(help: str) -> Any:
    return Option(help=help, metavar="LIST")


def _count(help: str) -> Any:
    return Option(help=help, min=1, max=10**9 - 1, metavar="N")


def _entries(option: str, text: str, pattern: str, example: str) -> list[re.Match[str]]:
    entries = text.split(",")
    if len(entries) > MOST_ENTRIES:
        raise InputError(f"{option} takes at most {MOST_ENTRIES} entries, not {len(entries)}")
    matches = [match for entry in entries if (match := re.fullmatch(pattern, entry))]
    if len(matches) != len(entries):
        raise InputError(
            f"{option} takes whole numbers from 1 to 999999999, as in {example}, not {text!r}"
        )
    return matches


def _numbers(option: str, text: str | None, example: str) -> list[int] | None:
    if text is None:
        return None
    return [int(match[1]) for match in _entries(option, text, _NUMBER, example)]


def _sizes(option: str, text: str | None, example: str) -> list[tuple[int, int]] | None:
    """Read a list of heights and widths, in which one number stands for a square."""
    if text is None:
        return None
    matches = _entries(option, text, f"{_NUMBER}(?:x{_NUMBER})?", example)
    return [(int(match[1]), int(match[2] or match[1])) for match in matches]


def bench(
    op: Annotated[str, Argument(help=OPS_HELP)],
    shape: Annotated[str | None, _text(SHAPE_HELP)] = None,
    dtype: Annotated[
        Dtype, Option("--dtype", "--precision", help="The type of the data.")
    ] = Dtype.float32,
    layout: Annotated[
        Layout | None, Option(help="The maps' layout. By default each runs on its faster one.")
    ] = None,
    device: Device = None,
    backward: Annotated[bool, Option("--backward", help="Time the backward pass too.")] = False,
    compiled: Annotated[
        bool, Option("--compile", help="Add torch.compile as a rival, which takes a while.")
    ] = False,
    as_json: AsJson = False,
    kernels: Annotated[str | None, _text("depthwise, convolution: sizes, as in 3,1x11.")] = None,
    dilations: Annotated[str | None, _text("depthwise: one for each kernel.")] = None,
    identity: Annotated[bool, Option("--identity", help="depthwise: add the input.")] = False,
    per_channel: Annotated[
        bool, Option("--per-channel", help="fft-attention: one weight for each channel.")
    ] = False,
    groups: Annotated[int | None, _count("grid-sample: groups of channels.")] = None,
    outputs: Annotated[int | None, _count("convolution, sliced-linear: output channels.")] = None,
    stride: Annotated[int | None, _count("convolution: the stride.")] = None,
    activation: Annotated[str | None, Option(help="convolution: silu, relu or none.")] = None,
    levels: Annotated[str | None, _text("deformable-attention: maps, as in 80,40x30.")] = None,
    points: Annotated[str | None, _text("deformable-attention: samples on each level.")] = None,
    keys: Annotated[int | None, _count("attention: the number of keys.")] = None,
    heads: Annotated[int | None, _count("sliced-attention: the number of heads.")] = None,
    full_width: Annotated[int | None, _count("Sliced ops: the weights' own width.")] = None,
) -> None:
    """Check an op on your own shape, then time it beside plain PyTorch."""
    sizes = _numbers("--shape", shape, "2,40,33,57")
    options = {
        "kernels": _sizes("--kernels", kernels, "3,1x11"),
        "dilations": _numbers("--dilations", dilations, "1,2"),
        "identity": identity or None,
        "per_channel": per_channel or None,
        "groups": groups,
        "outputs": outputs,
        "stride": stride,
        "activation": activation,
        "levels": _sizes("--levels", levels, "80,40x30"),
        "points": _numbers("--points", points, "3,6,3"),
        "keys": keys,
        "heads": heads,
        "full_width": full_width,
    }

    import torch

    from uavkernels.workloads.checking import WrongResultError
    from uavkernels.workloads.devices import open_device
    from uavkernels.workloads.measuring import measure
    from uavkernels.workloads.own_shapes import check_size, find_kind, make_workload

    sizes = sizes or list(find_kind(op).usual_shape)
    given = {name: value for name, value in options.items() if value is not None}
    workload = make_workload(op, sizes, given)
    if layout is Layout.channels_last and not workload.has_layouts:
        raise InputError(f"{op} takes tokens, which have no channels-last layout")
    place = open_device(device)
    check_size(workload, sizes[0], place)
    try:
        result = measure(
            workload,
            place,
            batch=sizes[0],
            dtype=getattr(torch, dtype),
            layout=layout,
            backward=backward,
            compiled=compiled,
        )
    except WrongResultError as error:
        sys.exit(f"error: {error}")
    if as_json:
        _print_json(result, sizes)
    else:
        _print_table(result)


def _print_json(result: "Result", shape: list[int]) -> None:
    figures = {"shape": shape, "speed_ups": result.speed_ups, "roofline": result.roofline}
    print(json.dumps(dataclasses.asdict(result) | figures, indent=2))


def _print_table(result: "Result") -> None:
    direction = result.direction.replace("_", " ")
    say(f"{result.op}: {result.case}, batch {result.batch}, {result.dtype}, {direction}")
    say(f"{result.backend} back end on {result.hardware}")
    rows = table("", "layout", "ms", "our speed-up", "error", text_columns=2)
    for name, seconds in result.seconds.items():
        ratio = "" if name == "ours" else f"{result.speed_ups[name]:.2f}x"
        error = f"{result.errors[name]:.1e}"
        rows.add_row(name, result.layouts[name], f"{1000 * seconds:.3f}", ratio, error)
    console.print(rows)
    ours = result.seconds["ours"]
    say(
        f"ours: {result.flops / ours / 1e9:,.1f} GFLOP/s and {result.bytes / ours / 1e9:,.1f} "
        f"GB/s, {result.roofline:.0%} of the roofline ({1000 * result.least_seconds:.3f} ms)"
    )
