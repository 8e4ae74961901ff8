"""Which GPU back ends are installed. Neither is imported before its first use."""

import functools
import importlib
import importlib.util
import os
from typing import Any

import torch

GPU_BACKENDS = ("triton", "cuda")
ANY_GPU = "gpu"  # The first of an op's GPU back ends that works, else its reference.
CUDA_DEVICE_TYPE = "cuda"  # The tests also build the CUDA kernels for the CPU.
CUDA_MODULE = "uavkernels._cuda"
REBUILD = "reinstall uavkernels with nvcc on PATH and this GPU in TORCH_CUDA_ARCH_LIST"


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def load(package: str, module: str) -> Any:
    """Import one of an op's modules of GPU kernels."""
    return importlib.import_module(f"uavkernels.ops.{package}.{module}")


def _cuda_was_built() -> bool:
    return importlib.util.find_spec(CUDA_MODULE) is not None


@functools.cache
def cuda_kernels() -> Any:
    try:
        return importlib.import_module(CUDA_MODULE)
    except ImportError as error:
        raise ImportError(f"the CUDA extension failed to load ({error}); {REBUILD}") from error


def cuda_architectures() -> list[str]:
    """Return what the CUDA kernels were built for, such as sm_87, or compute_90 for PTX."""
    return cuda_kernels().architectures.split() if _cuda_was_built() else []


@functools.cache
def why_absent(backend: str, device: torch.device) -> str | None:
    """Return why a back end is not installed, or None. A broken one fails its self-check later."""
    if backend == "cuda":
        present = device.type != "cuda" or _cuda_was_built()
        return None if present else f"this build has no CUDA kernels; {REBUILD}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return None
