"""The `uavkernels` command: argument parsing and printing, nothing else."""

import sys
import warnings
from typing import Any

import typer

from uavkernels.allocator import keep_freed_memory
from uavkernels.cli import data, demo, detect, info, learn, profile
from uavkernels.errors import DETECT_ADVICE, BackendError, DivergenceError, DriftError, InputError

app = typer.Typer(
    help="Fast kernels and detectors for small objects in UAV imagery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    info.info,
    data.check_data,
    learn.train,
    learn.search,
    detect.evaluate,
    detect.predict,
    detect.export,
    profile.profile,
):
    app.command()(command)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    keep_freed_memory()
    warnings.showwarning = _show_warning
    try:
        app()
    except (InputError, BackendError, DivergenceError, DriftError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. {DETECT_ADVICE}")
