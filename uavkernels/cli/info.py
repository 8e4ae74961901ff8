"""`uavkernels info`. It imports torch only when it runs."""

import itertools
import platform
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from uavkernels.cli.printing import console, say, table

if TYPE_CHECKING:
    import torch


def _print_report(title: str, report: dict[str, str | None]) -> None:
    rows = table(title, "state", text_columns=2)
    for name, reason in report.items():
        rows.add_row(name, "runs" if reason is None else f"no: {reason}")
    console.print(rows)


def _gpus() -> list["torch.device"]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def _describe(gpu: "torch.device") -> None:
    import torch

    from uavkernels.ops.dispatch import backend_report

    major, minor = torch.cuda.get_device_capability(gpu)
    say(f"{gpu}: {torch.cuda.get_device_name(gpu)}, compute capability {major}.{minor}")
    _print_report(f"back end on {gpu}", backend_report(gpu, torch.float32))


def _check_kernels(device: "torch.device") -> bool:
    """Compare every kernel on a GPU with the reference, and return whether all passed."""
    from uavkernels.ops.gpu.availability import why_absent
    from uavkernels.ops.gpu.survey import DTYPES, survey
    from uavkernels.ops.registration import OPERATIONS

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
    import torch

    from uavkernels import ops
    from uavkernels.ops.dispatch import backend_report
    from uavkernels.ops.extension import instruction_set_report
    from uavkernels.ops.gpu.availability import cuda_architectures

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

    gpus = _gpus()
    for gpu in gpus:
        _describe(gpu)
    if not check:
        return
    if not gpus:
        say("There is no GPU, so there are no GPU kernels to check.")
    verdicts = [_check_kernels(gpu) for gpu in gpus]
    if not all(verdicts):
        raise typer.Exit(1)
