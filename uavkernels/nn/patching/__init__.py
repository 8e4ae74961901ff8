"""Swaps our ops into someone else's model, and out again.

A swapped module changes its class, as in torch's `parametrize`. A replacement would lose its hooks
and the caller's references to it, and a model that is a single layer has no parent to hold one.
"""

from collections import Counter

from torch import nn

from uavkernels.nn.patching import attention, convolution
from uavkernels.nn.patching.attention import RTDetrSampling, _dfine_sampling
from uavkernels.nn.patching.convolution import DepthwiseConv2d

# Pickled models look up the classes and functions that were swapped in by these names.
__all__ = ["DepthwiseConv2d", "RTDetrSampling", "Swaps", "_dfine_sampling", "patch", "unpatch"]


class Swaps(dict[str, str]):
    """Maps the name of each module that `patch` swapped to its kind. Printing it counts them."""

    def __str__(self) -> str:
        lines = (f"{count} x {kind}" for kind, count in Counter(self.values()).items())
        return "\n".join(lines) or "nothing was swapped"


def patch(model: nn.Module) -> Swaps:
    """Make another library's model run on our kernels where they are faster, in place.

    It swaps large stride-1 depthwise convolutions, and the deformable attention of transformers'
    models, such as RT-DETR, D-FINE, Deformable DETR and Mask2Former. Results stay the same up to
    rounding, and a convolution's exact zeros stay zero. Parameters, hooks and `state_dict` keys do
    not change, and a swapped convolution still obeys later changes to its settings.

    Args:
        model: Any module.

    Returns:
        A dict from the name of each swapped module to its kind. Printing it gives a summary.
    """
    _check_model(model)
    swaps = Swaps()
    for name, module in model.named_modules():
        if kind := convolution.swap(module) or attention.swap(module):
            swaps[name] = kind
    return swaps


def unpatch(model: nn.Module) -> list[str]:
    """Undo `patch` in place, so that the model no longer needs uavkernels.

    It also takes a copy of a patched model, or one that was pickled. Parameters, hooks and
    settings stay as they are now.

    Args:
        model: Any module.

    Returns:
        The names of the modules that were restored.
    """
    _check_model(model)
    restored = []
    for name, module in model.named_modules():
        original = _class_before_patching(type(module))
        if attention.restore_core(module) or original is not type(module):
            module.__class__ = original
            restored.append(name)
    return restored


def _class_before_patching(cls: type) -> type:
    if not hasattr(cls, "class_before_patching"):
        return cls
    if "class_before_patching" in vars(cls):
        return cls.class_before_patching
    # `parametrize` has since made a subclass of ours. Copies of the model share it, so it stays.
    bases = tuple(map(_class_before_patching, cls.__bases__))
    name = cls.__name__.replace(cls.__bases__[-1].__name__, bases[-1].__name__)
    return type(name, bases, dict(vars(cls)))


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
