"""Registers a pair of native kernels as one differentiable `torch.library` op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("uavkernels", "DEF")


def _define(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"uavkernels::{name}", fake, lib=_library)
    return getattr(torch.ops.uavkernels, name).default


def register(
    name: str,
    *,
    kernels: tuple[Callable[..., Any], Callable[..., list[Tensor]]],
    fakes: tuple[Callable[..., Any], Callable[..., list[Tensor]]],
    save: Callable[..., None],
    differentiate: Callable[..., tuple[Any, ...]],
    ends_in_tensor_list: bool = False,
) -> Callable[..., Any]:
    """Defines `uavkernels::name` and `uavkernels::name_backward`, and returns the first.

    `save(ctx, output, *inputs)` and `differentiate(backward_op, ctx, grad)` are its autograd
    formula; both see a final tensor list as separate inputs. Of several outputs, only the first
    is differentiable. The graph holds this op, so a backward runs on its forward's back end.

    This does what `torch.library.custom_op` does, without the wrappers that take longer than a
    small map's whole convolution.
    """
    forward_op = _define(name, kernels[0], fakes[0])
    backward_op = _define(f"{name}_backward", kernels[1], fakes[1])

    def run(inputs: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return forward_op(*inputs)

    def forward(ctx: Any, inputs: tuple[Any, ...], *flat_inputs: Any) -> Any:
        output = run(inputs)
        save(ctx, output, *flat_inputs)
        return output

    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name}'s kernels have no second derivative; for create_graph=True, run the "
                'forward pass under uavkernels.backend("reference")'
            )
        return None, *differentiate(backward_op, ctx, grad)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def track(*inputs: Any) -> Any:
        # Forward-mode autograd is sent to the Function too, which refuses it. `run` would drop
        # the tangents silently.
        if forward_ad._current_level >= 0 or (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        ):
            flat_inputs = (*inputs[:-1], *inputs[-1]) if ends_in_tensor_list else inputs
            return function.apply(inputs, *flat_inputs)
        return run(inputs)

    _library.impl(name, track, "Autograd")
    return forward_op
