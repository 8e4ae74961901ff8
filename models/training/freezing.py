"""Keeps chosen parts of a model as they are while the rest trains."""

import warnings
from collections.abc import Collection, Sequence

from torch import nn

from uavkernels.errors import DataWarning, InputError

NECK = "neck"
_NOT_NECK = ("backbone", "decoder")


def frozen_names(model: nn.Module, wanted: Sequence[str]) -> set[str]:
    """Return the names of the tensors that these parts and prefixes stand for."""
    names = list(model.state_dict())
    frozen: set[str] = set()
    for prefix in wanted:
        if not (matches := _matches(prefix, names)):
            raise InputError(f"freeze: nothing is named {prefix!r}; {_advice(prefix, names)}")
        frozen.update(matches)
    if all(name in frozen for name, _ in model.named_parameters()):
        raise InputError(f"freeze: {', '.join(wanted)} leaves nothing to train")
    return frozen


def freeze_parameters(model: nn.Module, frozen: Collection[str]) -> None:
    """Take away their gradients. An optimiser passes over such parameters, and so does decay."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in frozen:
            parameter.requires_grad_(False)


def freeze_statistics(model: nn.Module, frozen: Collection[str]) -> None:
    """Make each frozen BatchNorm use its stored statistics. `model.train()` would undo it."""
    for name, module in model.named_modules(remove_duplicate=False):
        if f"{name}.running_mean" in frozen:
            module.eval()


def warn_if_untrained(model: nn.Module, frozen: Collection[str], learned: Collection[str]) -> None:
    """Say so if a frozen parameter is not among those that have learned something elsewhere."""
    parameters = [name for name, _ in model.named_parameters()]
    if untrained := [name for name in parameters if name in frozen and name not in learned]:
        warnings.warn(
            f"{len(untrained)} frozen tensors have learned nothing yet, and now never will; the "
            f"first is {untrained[0]}",
            DataWarning,
            stacklevel=3,
        )


def _matches(prefix: str, names: Sequence[str]) -> list[str]:
    """A module's whole name wins, so that `layers.1` does not take in `layers.10`."""
    if whole := [name for name in names if f"{name}.".startswith(f"{prefix}.")]:
        return whole
    if prefix == NECK:
        return [name for name in names if name.partition(".")[0] not in _NOT_NECK]
    return [name for name in names if name.startswith(prefix)]


def _advice(prefix: str, names: Sequence[str]) -> str:
    """List the parts, and what lies in the deepest module that the prefix does name."""
    advice = f"the parts are {', '.join(dict.fromkeys([*_children('', names), NECK]))}"
    module = prefix.rpartition(".")[0]
    while module and not _children(f"{module}.", names):
        module = module.rpartition(".")[0]
    if module:
        advice += f", and {module} holds {', '.join(_children(f'{module}.', names))}"
    return advice


def _children(start: str, names: Sequence[str]) -> list[str]:
    inside = (name.removeprefix(start) for name in names if name.startswith(start))
    return list(dict.fromkeys(name.partition(".")[0] for name in inside))
