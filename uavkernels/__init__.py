"""Fast kernels and detectors for small objects in UAV imagery."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["__version__", "backend", "nn", "ops", "patch", "unpatch"]

# These names need torch, which is slow to import and which `uavkernels.runtime` does without.
_MODULES = ("compat", "models", "nn", "ops")
_FUNCTIONS = {"backend": "ops.dispatch", "patch": "nn.patching", "unpatch": "nn.patching"}

if TYPE_CHECKING:
    from uavkernels import nn, ops
    from uavkernels.nn.patching import patch, unpatch
    from uavkernels.ops.dispatch import backend
else:

    def __getattr__(name: str) -> Any:
        """Import a public name when it is first used."""
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _FUNCTIONS:
            return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
