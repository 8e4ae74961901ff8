"""`uavkernels info`"""

import platform
from importlib.metadata import version

import torch

from uavkernels import ops
from uavkernels.cli.printing import console, say, table
from uavkernels.ops.dispatch import backend_report
from uavkernels.ops.extension import instruction_set_report


def _print_report(title: str, report: dict[str, str | None]) -> None:
    rows = table(title, "state", text_columns=2)
    for name, reason in report.items():
        rows.add_row(name, "runs" if reason is None else f"no: {reason}")
    console.print(rows)


def info() -> None:
    """Say which back end and instruction set run, and why the others don't."""
    say(
        f"uavkernels {version('uavkernels')}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.machine()}, "
        f"{torch.get_num_threads()} threads"
    )
    say(f"ops: {', '.join(ops.__all__)}")
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        _print_report(f"back end for {device} tensors", backend_report(device, torch.float32))
    if report := instruction_set_report():
        _print_report("instruction set", report)
