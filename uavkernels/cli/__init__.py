"""The `uavkernels` command: argument parsing and printing, nothing else."""

import atexit
import gc
import io
import sys
import warnings
from typing import Any

import typer

from uavkernels.allocator import keep_freed_memory
from uavkernels.cli import (
    bench,
    compare,
    data,
    demo,
    detect,
    feature_maps,
    info,
    learn,
    models,
    predict,
    profile,
    resplit,
    search,
    track,
)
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
    models.models,
    data.check_data,
    resplit.resplit,
    learn.train,
    search.search,
    compare.compare,
    detect.evaluate,
    predict.predict,
    track.track,
    detect.export,
    feature_maps.feature_maps,
    profile.profile,
    bench.bench,
):
    app.command(context_settings={"allow_extra_args": command is track.track})(command)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    """Run the command, and end it with one line for an error that the user can mend."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may not be UTF-8.
    keep_freed_memory()
    atexit.register(gc.freeze)  # A last collection of torch's objects would only delay the exit.
    warnings.showwarning = _show_warning
    try:
        app()
    except (InputError, BackendError, DivergenceError, DriftError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        needs_torch = error.name in ("torch", "uavkernels.models")
        without = ". Without torch, --weights must be an ONNX file" if needs_torch else ""
        sys.exit(f"error: {error}. {DETECT_ADVICE}{without}")
