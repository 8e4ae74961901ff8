"""`uavkernels info`"""

import itertools
import platform
from importlib.metadata import version
from typing import Annotated

import torch
import typer
from typer import Option

from uavkernels import ops
from uavkernels.cli.printing import console, say, table
from uavkernels.ops.dispatch import backend_report
from uavkernels.ops.extension import instruction_set_report
from uavkernels.ops.gpu.availability import cuda_architectures, why_absent
from uavkernels.ops.gpu.survey import DTYPES, survey
from uavkernels.ops.registration import OPERATIONS


def _print_report(title: str, report: dict[str, str | None]) -> None:
    rows = table(title, "state", text_columns=2)
    for name, reason in report.items():
        rows.add_row(name, "runs" if reason is None else f"no: {reason}")
    console.print(rows)


def _gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def _describe(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    say(f"{device}: {torch.cuda.get_device_name(device)}, compute capability {major}.{minor}")
    _print_report(f"back end on {device}", backend_report(device, torch.float32))


def _check(device: torch.device) -> bool:
    """Whether every kernel passed."""
    passed = True
    for operation, dtype in itertools.product(OPERATIONS, DTYPES):
        for backend in operation.gpu.BACKENDS:
            if why_absent(backend, device):
                continue
            for route, configurations, fault in survey(operation, backend, device, dtype):
                verdict = f"FAILED: {fault}" if fault else f"passed ({configurations} tiles)"
                say(f"{device} {backend} {operation.name}, {route}, {dtype}: {verdict}")
                passed &= fault is None
    return passed


def info(
    check: Annotated[
        bool, Option("--check", help="Compare every GPU kernel and tile with the reference.")
    ] = False,
) -> None:
    """Say which back end and instruction set run, and why the others don't."""
    say(
        f"uavkernels {version('uavkernels')}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.machine()}, "
        f"{torch.get_num_threads()} threads"
    )
    say(f"ops: {', '.join(ops.__all__)}")
    try:
        say(f"CUDA kernels built for: {', '.join(cuda_architectures()) or 'no architecture'}")
    except ImportError as error:
        say(str(error))
    _print_report("back end on the CPU", backend_report(torch.device("cpu"), torch.float32))
    if report := instruction_set_report():
        _print_report("instruction set", report)
    for device in _gpus():
        _describe(device)
    if check and not _gpus():
        say("There is no GPU, so there are no GPU kernels to check.")
    elif check and not all(list(map(_check, _gpus()))):
        raise typer.Exit(1)
