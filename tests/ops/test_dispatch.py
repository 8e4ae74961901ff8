import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import uavkernels
from uavkernels.errors import BackendError
from uavkernels.ops import dispatch, extension

from .harness import depthwise


def selected(device="cpu", dtype=torch.float32):
    return dispatch.select(torch.empty(0, device=device, dtype=dtype), [])


def test_the_kernels_run_where_they_can():
    assert selected() == selected(dtype=torch.bfloat16) == "cpu"
    assert selected(dtype=torch.float64) == selected("meta") == "reference"


@pytest.mark.parametrize("name", ["gpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_graph_made_on_a_gpu_runs_on_the_cpu(name, dtype):
    tokens = torch.randn(3, 1, 5, 2, 4, dtype=dtype)
    found = torch.ops.uavkernels.multi_head_attention(name, *tokens, 0.5)[0]
    assert torch.equal(found, uavkernels.ops.multi_head_attention(*tokens))


def test_tables_are_made_after_the_main_thread_has_returned():
    script = """
import threading
from uavkernels.ops.constants import run_on_new_thread
threading.Thread(target=lambda: (threading.main_thread().join(), run_on_new_thread(print))).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("\n", "")


def test_blocks_nest_and_outrank_the_variable(monkeypatch):
    monkeypatch.setenv("UAVKERNELS_BACKEND", "reference")
    with uavkernels.backend("cpu"):
        with pytest.raises(KeyError), uavkernels.backend("reference"):
            raise KeyError(selected())
        assert selected() == "cpu"
    assert selected() == "reference"


def test_a_block_leaves_other_threads_alone():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(selected()))
    with uavkernels.backend("reference"):
        thread.start()
        thread.join()
    assert seen == ["cpu"]


def test_a_compiled_function_follows_the_block():
    call, graphs = depthwise(), []

    def note(graph, _):
        graphs.append("uavkernels" in graph.code)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(call.function, backend=note, fullgraph=True)
    for name in ("cpu", "reference", "cpu"):
        with uavkernels.backend(name):
            compiled(**call.tensors)
    assert graphs == [True, False]


@pytest.mark.parametrize(
    ("name", "reason"), [("cpu", "float64"), ("cuda", "are on cpu"), ("triton", "are on cpu")]
)
def test_a_back_end_that_was_asked_for_never_falls_back(name, reason, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with uavkernels.backend(name), pytest.raises(BackendError, match=reason):
        depthwise().map(lambda _, tensor: tensor.double())()


def test_an_unknown_name_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="not 'gpu'"), uavkernels.backend("gpu"):
        pass
    monkeypatch.setenv("UAVKERNELS_BACKEND", "fast")
    with pytest.raises(ValueError, match="UAVKERNELS_BACKEND must be one of"):
        selected()


def test_the_variable_forces_an_instruction_set(monkeypatch):
    lowest = extension.instruction_sets[-1]
    monkeypatch.setenv("UAVKERNELS_CPU_ISA", lowest.name)
    assert extension._choose(extension.instruction_sets) is lowest
    monkeypatch.setenv("UAVKERNELS_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match="UAVKERNELS_CPU_ISA is 'mmx'"):
        extension._choose(extension.instruction_sets)


WITHOUT_EXTENSION = """
import sys, torch
sys.meta_path[:] = [finder for finder in sys.meta_path if "Editable" not in repr(finder)]
import uavkernels
run = lambda: uavkernels.ops.deformable_grid_sample(torch.ones(1, 1, 2, 2), torch.zeros(1, 2, 2, 2))
print(run().sum().item(), run().sum().item())
with uavkernels.backend("cpu"):
    run()
"""


@pytest.mark.parametrize(
    ("extra_file", "reason"),
    [("setup.py", "unbuilt source folder"), ("uavkernels/_C.so", "failed to load")],
)
def test_without_the_extension_one_warning_then_the_reference(tmp_path, extra_file, reason):
    package = Path(uavkernels.__file__).parent
    shutil.copytree(package, tmp_path / "uavkernels", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / extra_file).write_text("broken")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTENSION],
        cwd=tmp_path,
        env={**os.environ, "PYTHONWARNINGS": "always"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "4.0 4.0\n"
    (warning,) = [line for line in done.stderr.splitlines() if "FallbackWarning:" in line]
    assert reason in warning
    assert "pip install" in warning
    assert "BackendError: the cpu back end was asked for" in done.stderr


def test_a_plain_call_skips_torchs_dispatcher_but_nothing_that_watches_it():
    call, name = depthwise(), "uavkernels::multi_kernel_depthwise_conv2d"
    expected, seen = call(), []

    class Noted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest):
            seen.append(str(function))
            return super().__torch_function__(function, *rest)

    assert torch.equal(call.map(lambda n, t: t.as_subclass(Noted) if "[2]" in n else t)(), expected)
    assert "uavkernels.multi_kernel_depthwise_conv2d.default" in seen
    lazily_negated = call.map(lambda _, tensor: torch.complex(tensor, -tensor).conj().imag)
    assert lazily_negated.tensors["x"].is_neg()
    torch.testing.assert_close(lazily_negated(), expected, rtol=1e-4, atol=1e-4)
    with torch.autograd.profiler.profile() as profile:
        call()
    assert name in {event.name for event in profile.function_events}
