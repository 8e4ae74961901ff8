"""Loads the C++ extension and picks its instruction set."""

import importlib
import os
import warnings
from pathlib import Path
from typing import Any

import torch  # noqa: F401  Loaded first, so that the extension shares its OpenMP runtime.

from uavkernels.errors import FallbackWarning

ISA_VARIABLE = "UAVKERNELS_CPU_ISA"
_PACKAGE = Path(__file__).parents[1]


def _load() -> tuple[list[Any], str | None]:
    try:
        return importlib.import_module("uavkernels._C").instruction_sets(), None
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and (_PACKAGE.parent / "setup.py").exists():
            return [], (
                f"Python imported the unbuilt source folder {_PACKAGE}; "
                "start it in another folder, or run `pip install -e .`"
            )
        if isinstance(error, ModuleNotFoundError):
            return [], (
                "it was installed without its kernels; install a C++17 compiler with OpenMP, and "
                "run `pip install --force-reinstall --no-deps .` in the source folder"
            )
        return [], (
            f"the C++ extension failed to load ({error}); "
            "rebuild it with `pip install --force-reinstall --no-deps .` in the source folder"
        )


def _choose(instruction_sets: list[Any]) -> Any:
    usable = {isa.name: isa for isa in instruction_sets if isa.supported}
    name = os.environ.get(ISA_VARIABLE) or next(iter(usable))
    if name not in usable:
        raise ValueError(f"{ISA_VARIABLE} is {name!r}, but this machine runs {', '.join(usable)}")
    return usable[name]


instruction_sets, load_error = _load()
kernels: Any = None if load_error else _choose(instruction_sets)

if load_error:
    warnings.warn(
        f"uavkernels runs on its slow reference back end: {load_error}",
        FallbackWarning,
        stacklevel=1,
    )


def instruction_set_report() -> dict[str, str | None]:
    """Return for each built instruction set the reason why it does not run, or None if it does."""
    forced = bool(os.environ.get(ISA_VARIABLE))

    def reason(isa: Any) -> str | None:
        if isa is kernels:
            return None
        if not isa.supported:
            return "this processor lacks it"
        return f"{ISA_VARIABLE} asks for {kernels.name}" if forced else f"{kernels.name} is faster"

    return {isa.name: reason(isa) for isa in instruction_sets}
