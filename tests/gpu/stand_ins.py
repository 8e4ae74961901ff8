"""Lets tests on CPU tensors run the GPU back ends: on a GPU if there is one, else emulated."""

import functools
import hashlib
import importlib.util
import os
import runpy
import subprocess
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pybind11
import torch
from torch.utils._pytree import tree_map_only

from uavkernels import ops
from uavkernels.ops import dispatch
from uavkernels.ops.gpu import availability

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
toolchain = SimpleNamespace(**runpy.run_path(str(ROOT / "csrc/cuda/toolchain.py")))


@functools.cache
def cuda_kernels_on_host():
    """The CUDA extension, compiled as plain C++ against the headers in cuda_on_host/."""
    headers = Path(__file__).parent / "cuda_on_host"
    files = sorted(file for folder in (ROOT / "csrc/cuda", headers) for file in folder.glob("*.*"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    library = ROOT / "build/cuda_on_host" / (digest + sysconfig.get_config_var("EXT_SUFFIX"))
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        includes = [headers, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include")]
        # Several pytest workers may be building it.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = [
                *(os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC"),
                *("-fvisibility=hidden", "-fsanitize=alignment", "-fno-sanitize-recover"),
                "-U_FORTIFY_SOURCE",  # It forbids the fibers' jumps from stack to stack.
                *(f"-I{include}" for include in includes),
                *('-DUAVKERNELS_ARCHITECTURES="host"', "-o", f"{folder}/built", "-x", "c++"),
                *(file for file in files if file.suffix in (".cu", ".cpp")),
            ]
            subprocess.run(command, check=True)
            os.replace(f"{folder}/built", library)
    spec = importlib.util.spec_from_file_location("_cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def emulate_cuda(monkeypatch):
    monkeypatch.setattr(availability, "cuda_kernels", cuda_kernels_on_host)
    monkeypatch.setattr(availability, "CUDA_DEVICE_TYPE", "cpu")


def hurry_the_interpreter(monkeypatch):
    """It sets the language up again for each helper's call, and computes overflow checks that it
    then ignores. Those take most of its time."""
    from triton.runtime import interpreter

    usual_call, prepared = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **named):
        if function.fn.__module__ not in prepared:
            prepared.add(function.fn.__module__)
            return usual_call(function, *arguments, **named)
        return function.rewrite()(*arguments, **named)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def _moved(tensor, device):
    """With the same strides, and the same NaNs between its elements if there are few."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    if size > 2**30:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        ).copy_(tensor)
    storage = tensor.detach().as_strided((size,), (1,), 0).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device):
        ctx.home = tensor.device
        return _moved(tensor, device)

    @staticmethod
    def backward(ctx, grad):
        return _moved(grad, ctx.home), None


def _on_gpu(function, *arguments, **named):
    if dispatch.requested() not in availability.GPU_BACKENDS:
        return function(*arguments, **named)
    pairs = []

    def move(tensor):
        pairs.append((tensor, _Move.apply(tensor, DEVICE)))
        return pairs[-1][1]

    arguments, named = tree_map_only(torch.Tensor, move, (arguments, named))
    with torch.autocast("cuda", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")):
        out = function(*arguments, **named)
    for original, moved in pairs:
        torch.testing.assert_close(moved.cpu(), original, rtol=0, atol=0, equal_nan=True)
    return _Move.apply(out, "cpu").clone()


def send_ops_to_gpu(monkeypatch):
    for name in ops.__all__:
        monkeypatch.setattr(ops, name, functools.partial(_on_gpu, getattr(ops, name)))
