"""Finds changes to a model that its weights file would not keep, or that its detector missed."""

import copy
from collections.abc import Iterator
from inspect import isfunction

import torch
from torch import nn

from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.weights import build_outline, misfit_tensor
from uavkernels.nn.patching import patch

# Attributes that do not bear on what a trained model predicts.
_HARMLESS = {"training", "pretrained", "momentum", "inplace", "grad_checkpointing"}
_HARMLESS |= {"p", "drop_prob", "drop_rate"}  # Rates of dropout.


def find_alteration(model: DetectionModel) -> str | None:
    """Say how a model differs from the network that its config builds, or return None.

    A weights file holds only the config and the tensors, so any such difference would be lost.
    """
    model = copy.deepcopy(model.deployable())
    usual = build_outline(model.config, model.fused)
    # Patching changes no output, and with both sides patched it makes no difference.
    patch(model)
    patch(usual)
    if (difference := next(_differences(model, usual, "model"), None)) is not None:
        return difference
    name = misfit_tensor(model.state_dict(), usual)
    return None if name is None else f"its tensor {name} was added, removed or reshaped"


def _differences(module: nn.Module, usual: nn.Module, name: str) -> Iterator[str]:
    if type(module) is not type(usual):
        yield f"{name} is a {type(module).__name__}, not the {type(usual).__name__} of its config"
        return
    if "forward" in vars(module) and "forward" not in vars(usual):
        yield f"{name} was given another forward"
    for key, expected in vars(usual).items():
        if key in _HARMLESS or key.startswith("_") or not _is_setting(expected):
            continue
        if (found := getattr(module, key, None)) != expected:
            yield f"{name}.{key} is {found!r}, not the {expected!r} of its config"
    children, usual_children = _children(module), _children(usual)
    for key in sorted(children.keys() ^ usual_children.keys()):
        yield f"{name}.{key} was {'added' if key in children else 'removed'}"
    for key, child in usual_children.items():
        if key in children:
            yield from _differences(children[key], child, f"{name}.{key}")


def _children(module: nn.Module) -> dict[str, nn.Module]:
    # Not `named_children`, which lists a module only once where it stands in several places.
    below = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in below if name and "." not in name}


def _is_setting(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, (bool, int, float, str)) or isfunction(value)


def fuses_to(model: DetectionModel, fused: DetectionModel) -> bool:
    """Return whether a model, as it is now, still gives the fused network that was made of it."""
    fresh = copy.deepcopy(model.deployable()).fuse()
    # The model may have been patched since, which changes no output.
    earlier = copy.deepcopy(fused)
    patch(fresh)
    patch(earlier)
    tensors = fresh.state_dict()
    if any(_differences(fresh, earlier, "model")) or misfit_tensor(tensors, earlier):
        return False
    # Folding rounds a little differently on another device.
    return all(
        torch.allclose(tensors[name].to(tensor), tensor, rtol=1e-5, atol=1e-6, equal_nan=True)
        for name, tensor in earlier.state_dict().items()
    )
