import json
import sys
import warnings
from dataclasses import replace

import pytest
import torch

from uavkernels import cli, ops
from uavkernels.cli.bench import OPS_HELP
from uavkernels.workloads import devices, other_workloads, own_shapes, rounds, workloads
from uavkernels.workloads.checking import Checker, WrongResultError

SMALL = {
    "depthwise": "--shape 2,5,9,7 --kernels 3,1x11 --dilations 2,1 --identity",
    "fft-attention": "--shape 2,3,6,7",
    "grid-sample": "--shape 2,6,5,7 --groups 3",
    "convolution": "--shape 2,3,9,8 --kernels 5 --outputs 4 --stride 2 --activation relu",
    "deformable-attention": "--shape 2,5,3,4 --levels 6x5,1 --points 2,1",
    "attention": "--shape 2,5,3,4 --keys 3",
    "sliced-attention": "--shape 2,5,12 --heads 3 --full-width 16",
    "sliced-linear": "--shape 2,5,12 --outputs 7 --full-width 16",
    "sliced-layer-norm": "--shape 2,5,12 --full-width 16",
}


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command for two rounds, with no GPU and with made-up ceilings."""
    monkeypatch.setattr(rounds, "MOST_ROUNDS", 2)
    monkeypatch.setattr(devices, "_ceilings", lambda *_: (1e11, 1e10))
    monkeypatch.setattr(devices, "keep_freed_memory", lambda **_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["uavkernels", "bench", *line.split()])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or capsys.readouterr().out

    return run


def test_every_op_can_be_timed_and_has_a_benchmark():
    assert {kind.function for kind in own_shapes.KINDS.values()} == set(ops.__all__)
    assert {workload.op for workload in workloads() + other_workloads()} == set(ops.__all__)
    assert OPS_HELP.replace(" or", ",").rstrip(".").split(", ") == list(own_shapes.KINDS)


@pytest.mark.parametrize("op", own_shapes.KINDS)
@pytest.mark.parametrize("options", ["", "--backward", "--backward --dtype bfloat16"])
def test_each_op_is_checked_and_timed(bench, op, options):
    result = json.loads(bench(f"{op} {SMALL[op]} {options} --json"))
    assert (result["op"], result["batch"]) == (own_shapes.KINDS[op].function, 2)
    assert result["direction"] == ("with_backward" if options else "forward")
    assert list(result["seconds"]) == ["ours", "published", "best"]
    assert result["speed_ups"]["best"] == result["seconds"]["best"] / result["seconds"]["ours"]
    least, most = (1e-4, 2e-2) if "bfloat16" in options else (0, 1e-5)
    assert least <= result["errors"]["ours"] < most


def test_a_gradient_that_is_exactly_zero_passes_the_check(bench):
    assert "of the roofline" in bench("attention --shape 1,5,2,4 --keys 1 --backward")


def test_the_roofline_counts_the_whole_batch(bench):
    result = json.loads(bench("depthwise --shape 2,4,5,6 --kernels 3 --json"))
    assert (result["flops"], result["bytes"]) == (2 * 9 * 240, 4 * (240 + 36 + 4 + 240))
    assert result["roofline"] == result["bytes"] / 1e10 / result["seconds"]["ours"]


def test_the_table_shows_the_layout_that_was_asked_for(bench):
    printed = bench("fft_channel_attention --shape 1,2,4,4 --per-channel --layout channels-last")
    assert printed.startswith("fft_channel_attention: per channel, 2x4x4, batch 1, float32")
    assert printed.count("channels-last") == 3
    assert "of the roofline" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pooling", "there is no op 'pooling'; the ops are depthwise, "),
        ("depthwise --shape 2,40,33", "takes a --shape of B,C,H,W, not 3 numbers"),
        *((f"depthwise --shape={text}", "--shape takes whole") for text in ("", "1,0,2,2", "-1")),
        *((f"depthwise --kernels {text}", "--kernels takes whole") for text in ("3x", "9" * 5000)),
        ("depthwise --kernels " + ",".join("3" * 17), "at most 16 entries"),
        ("depthwise --kernels 3,5x4", "odd sides, not 5x4"),
        ("depthwise --kernels 3,5 --dilations 2", "2 kernels, but 1 dilations"),
        ("depthwise --heads 2", "takes no --heads; its own options are --kernels, "),
        ("depthwise --device tpu", "must be cpu, cuda or cuda:N"),
        ("depthwise --device cuda", "torch finds 0 CUDA GPUs"),
        ("grid-sample --groups 7", "groups (7) must divide"),
        ("grid-sample --shape 1,4,1,9", "at least 2x2"),
        ("convolution --shape 1,4,2,2 --kernels 1x9", "does not fit"),
        ("convolution --activation tanh", "relu, silu or none"),
        ("deformable-attention --points 2,2", "3 levels, but 2 counts"),
        ("attention --layout channels-last", "no channels-last layout"),
        ("sliced-attention --heads 7", "heads (7) must divide"),
        ("sliced-linear --full-width 8", "full width (8) is less"),
        *(
            (f"{op} --shape {','.join(['999999992'] * len(kind.usual_shape))}", "too large")
            for op, kind in own_shapes.KINDS.items()
        ),
        ("depthwise --shape 1,1,8,8 --kernels 3 --dilations 9999999", "too large"),
        ("depthwise --shape 1,1,999,999 --kernels 999", "multiply-adds"),
        ("attention --shape 1,3000000,1,1", "too large"),
        ("deformable-attention --levels 999999", "too large"),
        ("sliced-linear --full-width 9999999", "too large"),
    ],
    ids=lambda text: text[:50],
)
def test_a_bad_request_is_refused(bench, line, message):
    printed = bench(line)
    assert printed.startswith("error: ")
    assert message in printed


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    kind = own_shapes.KINDS["depthwise"]
    wrong = replace(kind.make((2, 4, 4)), run=lambda x, *_: x)
    monkeypatch.setitem(own_shapes.KINDS, "depthwise", kind._replace(make=lambda shape: wrong))
    assert bench("depthwise").startswith("error: ours: the result is off by ")


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_gradient_is_found(factor):
    workload = own_shapes.make_workload("depthwise", (1, 2, 4, 4), {})

    def wrong(*inputs):
        inputs[-1].register_hook(lambda grad: factor * grad)
        return workload.run(*inputs)

    inputs = workload.inputs()
    with pytest.raises(WrongResultError, match="the gradient is off"):
        Checker(workload, inputs, True, 1e-4).check("ours", wrong, inputs)
