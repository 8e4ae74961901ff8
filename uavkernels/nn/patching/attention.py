"""Runs the deformable attention of transformers' models on our op.

transformers reaches its sampling formula in three ways. RT-DETR, Deformable DETR and their kin call
a child module. D-FINE calls a function that it holds in an attribute. RT-DETRv2, Mask2Former and
OneFormer call a global function of their file.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from uavkernels import ops
from uavkernels.nn.patching.calls import is_plain_input
from uavkernels.ops.deformable_attention import sample_by_level

KIND = "deformable attention"
CORE = "ms_deformable_attn_core"  # D-FINE's attribute.

Shapes = Sequence[Sequence[int]]


def _suits_our_op(value: Tensor, shapes: Shapes, method: str = "default") -> bool:
    # The "discrete" method takes the nearest pixel, which our op does not.
    if method != "default" or not is_plain_input(value):
        return False
    return all(isinstance(side, (int, torch.SymInt)) for shape in shapes for side in shape)


def _dfine_sampling(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str = "default",
) -> Tensor:
    return ops.multi_scale_deformable_attention(value, shapes, locations, weights, points)


# Each function of transformers that we stand in for, with its arguments and our version of it.
_ARGUMENTS = ["value", "value_spatial_shapes", "sampling_locations", "attention_weights"]
_FUNCTIONS: dict[str, tuple[list[str], Callable[..., Tensor]]] = {
    "multi_scale_deformable_attention": (_ARGUMENTS, sample_by_level),
    "multi_scale_deformable_attention_v2": (
        [*_ARGUMENTS, "num_points_list", "method"],
        _dfine_sampling,
    ),
}


def _ours_or_theirs(
    ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *arguments: Any, **named: Any
) -> Tensor:
    if not named and _suits_our_op(*arguments[:2], *arguments[5:]):
        return ours(*arguments)
    return theirs(*arguments, **named)


def _stand_in_for(function: Any) -> Callable[..., Tensor] | None:
    """Return a function to call in place of one of transformers', or None if we have none."""
    if not (inspect.isfunction(function) and _is_from_transformers(function)):
        return None
    arguments, ours = _FUNCTIONS.get(function.__name__, ([], None))
    if ours is None or list(inspect.signature(function).parameters) != arguments:
        return None
    return functools.partial(_ours_or_theirs, ours, function)


class RTDetrSampling(nn.Module):
    """Holds the `forward` for transformers' MultiScaleDeformableAttention.

    A model that was stored whole after the first release's `patch` holds this class itself.
    """

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Shapes,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        shapes, samples = value_spatial_shapes_list, (sampling_locations, attention_weights)
        theirs = getattr(self, "class_before_patching", None)
        if theirs is None or _suits_our_op(value, shapes):
            return sample_by_level(value, shapes, *samples)
        return theirs.forward(
            self, value, value_spatial_shapes, shapes, level_start_index, *samples, im2col_step
        )


def _forward_for(original: Any) -> Callable[..., Any] | None:
    """Return a `forward` on our op for one of transformers' classes, or None if we have none."""
    forward = original.forward
    if original.__name__ == "MultiScaleDeformableAttention":
        ours = RTDetrSampling.forward
        theirs_takes, ours_takes = (list(inspect.signature(f).parameters) for f in (forward, ours))
        return ours if theirs_takes == ours_takes else None
    if not inspect.isfunction(forward):
        return None
    for name in _FUNCTIONS.keys() & set(forward.__code__.co_names):
        if stand_in := _stand_in_for(forward.__globals__.get(name)):
            return _with_global(forward, name, stand_in)
    return None


def _with_global(function: Any, name: str, value: Any) -> Callable[..., Any]:
    """Copy a function, with one global name changed. Other models keep the file's own."""
    names = function.__globals__ | {name: value}
    del names["__name__"]  # With it, `torch.compile` would look each name up in the file.
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    twin = FunctionType(code, names, function.__name__, defaults, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.cache
def _patched_class(original: type) -> type | None:
    """Return a subclass that runs our op. transformers finds its layers by class and by name."""
    forward = _forward_for(original)
    if forward is None:
        return None
    members = {"forward": forward, "class_before_patching": original, "__reduce_ex__": _reduce}
    return type(original.__name__, (original,), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Tell pickle and deepcopy how to make the module, whose class cannot be found by name."""
    return _new_patched_module, (module.class_before_patching,), module.__getstate__()


def _new_patched_module(original: type) -> nn.Module:
    return object.__new__(_patched_class(original) or original)


def _is_from_transformers(thing: Any) -> bool:
    return str(thing.__module__).startswith("transformers.")


def swap(module: nn.Module) -> str | None:
    """Swap our op into the module if it suits, and say what kind of module that is."""
    settings = vars(module)
    if settings.get("decoder_method", settings.get("method", "default")) != "default":
        return None
    if stand_in := _stand_in_for(settings.get(CORE)):
        setattr(module, CORE, stand_in)
        return KIND
    # A subclass, or a `forward` set on the instance, may compute anything.
    original: type = type(module)
    if not _is_from_transformers(original) or "forward" in settings:
        return None
    if patched := _patched_class(original):
        module.__class__ = patched
        return KIND
    return None


def restore_core(module: nn.Module) -> bool:
    """Give the module its own sampling function back, and return whether it held ours."""
    core = vars(module).get(CORE)
    if not (isinstance(core, functools.partial) and core.func is _ours_or_theirs):
        return False
    setattr(module, CORE, core.args[1])
    return True
