"""The kernels compile for GPUs that are not here, within those GPUs' limits."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest

from .stand_ins import ROOT, toolchain

ON_TENSOR_CORES = re.compile(
    r"(attention|convolution)\.triton\.|_banded\._co(nvolve|rrelate)|hartley\._transform"
)
NARROW = ("_spread_bands", "_join_moments", "_join_gradients")  # They read a few numbers.


def all_triton_kernels():
    folder = ROOT / "uavkernels/ops"
    for file in folder.glob("*/triton*.py"):
        for node in ast.parse(file.read_text()).body:
            if "kernel" in map(ast.unparse, getattr(node, "decorator_list", [])):
                yield f"{file.parent.name}.{file.stem}.{node.name}"


def triton_cases():
    for capability in (80, 89, 90, 120):
        for dtype in ("bfloat16", "float16", "float32"):
            in_ci = (capability, dtype) == (89, "bfloat16")  # Of the GPUs, 89 has the least room.
            yield pytest.param(capability, dtype, marks=[] if in_ci else pytest.mark.slow)


@pytest.mark.parametrize(("capability", "dtype"), list(triton_cases()))
def test_triton_kernels(capability, dtype):
    """Each on the first tile that fits that GPU's shared memory; the program fails if none does."""
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/gpu/compile_triton.py", str(capability), dtype],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == set(all_triton_kernels())
    assert {kernel["batch"] for kernel in kernels} == {2}, "another batch size compiled anew"
    for kernel in kernels:
        name, is_aligned = kernel["kernel"], kernel["constants"].get("VECTOR") != 1
        assert kernel["spilled"] == 0, kernel
        assert kernel["matrix_instructions"] == bool(ON_TENSOR_CORES.search(name)), kernel
        assert kernel["wide_loads"] or not is_aligned or name.endswith(NARROW), kernel


@pytest.mark.skipif(toolchain.find_nvcc() is None, reason="there is no nvcc")
@pytest.mark.parametrize(
    "architecture",
    ["sm_75", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_87", "sm_90"))],
)
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/cuda/*.cu")), ids=lambda path: path.stem)
def test_cuda_kernels(source, architecture, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = ["--cubin", "--resource-usage", "--Werror=all-warnings", "-o", tmp_path / "cubin"]
    report = toolchain.run_nvcc([architecture], [*toolchain.FLAGS, *arguments, source])
    in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert set(in_memory) == {"0"}
    assert max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0) <= 48 * 1024
