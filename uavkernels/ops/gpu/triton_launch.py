"""Launches Triton kernels, on the fastest tile configuration that fits the GPU.

Triton's own autotuner would time kernels during a graph capture, and in deterministic mode.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources

from uavkernels.ops.gpu import script, timing
from uavkernels.ops.gpu.trial import NoTileFitsError, current

Tiles = dict[str, int]  # Values of a kernel's tile parameters, with num_warps and num_stages.

_fastest: dict[tuple[Any, ...], int] = {}  # A place in the kernel's list of tiles.


def kernel(function: Callable[..., None]) -> Any:
    """Apply `triton.jit`, so that no integer's value causes a new compilation.

    A kernel learns of alignment from a constant instead, through `aligned`.
    """
    parameters = inspect.signature(function).parameters.values()
    integers = [p.name for p in parameters if p.annotation is int or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integers)


@triton.jit
def aligned(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Return the same number, which the compiler now knows to be a multiple of VECTOR."""
    return number // VECTOR * VECTOR


def launch(
    function: Any,
    configurations: Sequence[Tiles],
    programs: Callable[[Tiles], int],
    *arguments: Any,
    adds_to: Tensor | None = None,
    tuned_for: Hashable = None,
    **constants: Any,
) -> None:
    """Run a kernel as `programs(tiles)` programs, on the best of the tile configurations.

    Tuning runs a kernel many times, so it must not change its inputs. The exception is `adds_to`,
    which starts as zeros. Calls of about one size share their tuning, unless `tuned_for` differs.
    """
    options = [_Option(programs(tiles), constants | tiles) for tiles in configurations]
    main, trial, tuning_key = arguments[0], current.trial, None
    if trial is not None:
        trial.configurations = max(trial.configurations, len(options))
        first = min(trial.configuration, len(options) - 1)
        options = [*options[first:], *options[:first]]
    elif len(options) > 1 and current.is_tuned:
        size = timing.size_class(main)
        tiles = tuple(tuple(each.items()) for each in configurations)
        tuning_key = (
            function,
            tiles,
            main.device,
            main.dtype,
            size,
            tuned_for,
            *constants.values(),
        )
    script.submit(_Launch(function, options, tuning_key), (adds_to, *arguments))


class _Option(NamedTuple):
    programs: int
    constants: dict[str, Any]


class _Launch:
    """Chooses among the options when it first runs, and keeps to that choice."""

    def __init__(
        self, function: Any, options: list[_Option], tuning_key: tuple[Any, ...] | None
    ) -> None:
        self._function, self._options, self._tuning_key = function, options, tuning_key
        self._repeat: Callable[..., object] | None = None

    def __call__(self, adds_to: Tensor | None, *arguments: Any) -> None:
        if self._repeat is not None:
            self._repeat(*arguments)
            return
        for option in self._best_first(adds_to, arguments):
            try:
                compiled = self._start(option, arguments)
            except OutOfResources as error:
                shortage = f"{error.required} of {error.name}, and this GPU has {error.limit}"
            else:
                self._repeat = self._repeater(option, compiled, len(arguments))
                return
        raise NoTileFitsError(f"the smallest tile of {self._function.fn.__name__} needs {shortage}")

    def _start(self, option: _Option, arguments: Sequence[Any]) -> Any:
        return start(self._function, option.programs, arguments, option.constants)

    def _repeater(self, option: _Option, compiled: Any, given: int) -> Callable[..., object]:
        """Return a call that spares Triton the search for the kernel that suits its arguments.

        A script's launches always have the same types and alignment, so it is the same kernel.
        """
        if compiled is None:  # It was interpreted.
            return lambda *arguments: self._start(option, arguments)
        run = compiled[option.programs, 1, 1]
        constants = [option.constants[name] for name in self._function.arg_names[given:]]
        return lambda *arguments: run(*arguments, *constants)

    def _best_first(self, adds_to: Tensor | None, arguments: Sequence[Any]) -> list[_Option]:
        key, options = self._tuning_key, self._options
        if key is None:
            return options
        if key not in _fastest:
            if torch.cuda.is_current_stream_capturing():
                return options
            times = [_milliseconds(partial(self._start, option, arguments)) for option in options]
            _fastest[key] = times.index(min(times))
            if adds_to is not None:
                adds_to.zero_()
        return [options[_fastest[key]], *options]


def start(function: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Launch a kernel, and return its compiled form if it has one."""
    return function[(programs,)](*arguments, **constants)


def _milliseconds(run: Callable[[], object]) -> float:
    try:
        return timing.milliseconds(run)
    except OutOfResources:
        return torch.inf
