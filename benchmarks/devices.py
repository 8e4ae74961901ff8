"""Picks the device that a benchmark runs on."""

import functools

import pytest
import torch

from uavkernels.workloads.devices import open_device

HAS_GPU = torch.cuda.is_available()

_open_once = functools.cache(open_device)


def bench_for(on_gpu, config):
    if on_gpu and not HAS_GPU and not config.getoption("--dry-run"):
        pytest.skip("there is no GPU")
    return _open_once("cuda" if on_gpu and HAS_GPU else "cpu")


def is_dry_run(on_gpu):
    """A GPU's case that runs on the CPU only shows that its code works, so it should be tiny."""
    return on_gpu and not HAS_GPU


def dtype_for(bench, config):
    name = config.getoption("--dtype")
    return getattr(torch, name) if name else bench.dtype
