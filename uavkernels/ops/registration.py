"""Registers an op's kernels as one differentiable `torch.library` op."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from uavkernels.ops import dispatch
from uavkernels.ops.batching import run_for_each_item
from uavkernels.ops.gpu import choice
from uavkernels.ops.gpu.operation import Operation
from uavkernels.ops.torch_internals import (
    any_requires_grad,
    below_autograd,
    is_forward_mode,
    is_in_torch_func,
    is_watched,
)

_library = torch.library.Library("uavkernels", "DEF")

OPERATIONS: list[Operation] = []


def _run_kernel(
    on_cpu: Callable[..., Any], on_gpu: Callable[..., Any], backend: str, *arguments: Any
) -> Any:
    backend = dispatch.backend_for_device(backend, arguments[0])
    return on_cpu(*arguments) if backend == "cpu" else on_gpu(backend, *arguments)


def _are_plain(inputs: Sequence[Any]) -> bool:
    """Return whether torch's dispatcher would hand these to a kernel just as they are."""
    for each in inputs:
        if isinstance(each, Tensor):
            if type(each) not in (Tensor, Parameter) or each.is_neg():
                return False
        elif isinstance(each, (list, tuple)) and not _are_plain(each):
            return False
    return True


def _needs_the_dispatcher(inputs: Sequence[Any]) -> bool:
    """Two trips through torch's dispatcher take as long as all the rest of a small call."""
    return torch.compiler.is_compiling() or is_watched() or not _are_plain(inputs)


def _define(
    name: str, typed: Callable[..., Any], kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Define an op that has the arguments of the function `typed`."""
    schema = torch.library.infer_schema(typed, mutates_args=(), op_name=name)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    for device in ("CPU", "CUDA"):
        _library.impl(name, kernel, device)
    torch.library.register_fake(f"uavkernels::{name}", lambda _, *rest: fake(*rest), lib=_library)
    op = getattr(torch.ops.uavkernels, name).default
    torch.library.register_vmap(op, partial(run_for_each_item, op), lib=_library)
    return op


def _count_inputs(gpu: ModuleType) -> int:
    return len(inspect.signature(gpu.forward).parameters) - 1  # Less the back end's name.


def register_untracked(
    name: str, *, gpu: ModuleType, formula: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Do as `register` does, for GPU kernels whose callers never need a gradient."""
    operation = Operation(name, gpu, formula, fake, None, _count_inputs(gpu))
    OPERATIONS.append(operation)
    kernel = partial(_run_kernel, operation.formula_forward, partial(choice.forward, operation))
    op = _define(name, gpu.forward, kernel, fake)

    def call(backend: str, *inputs: Any) -> Tensor:
        with below_autograd():
            return (op if _needs_the_dispatcher(inputs) else kernel)(backend, *inputs)

    return call


def register(
    name: str,
    *,
    native: ModuleType | None,
    gpu: ModuleType,
    formula: Callable[..., Tensor],
    fakes: tuple[Callable[..., Any], Callable[..., list[Tensor]]],
    save: Callable[..., None],
    differentiate: Callable[..., tuple[Any, ...]],
    ends_in_tensor_list: bool = False,
) -> Callable[..., Any]:
    """Define `uavkernels::name` and `uavkernels::name_backward`, and return a call of the first.

    They take the arguments of `gpu.forward` and `gpu.backward`, of which the first is the back
    end's name. The CPU's kernels in `native` take the rest. With none, a CPU runs the formula.
    The backward's are the gradient, the forward's inputs and any more. It returns a gradient for
    each tensor among those inputs, in that tensor's type.

    `save(ctx, output, *inputs)` and `differentiate(backward, ctx, grad)` are the autograd
    formula; both see a final tensor list as separate inputs. Of several outputs, only the first
    is differentiable. The graph holds the name, so a backward runs on its forward's back end.

    This does what `torch.library.custom_op` does, without the wrappers that take longer than a
    small map's whole convolution.
    """
    operation = Operation(name, gpu, formula, *fakes, _count_inputs(gpu))
    OPERATIONS.append(operation)
    cpu_forward = native.forward if native else operation.formula_forward
    cpu_backward = native.backward if native else operation.formula_backward
    kernel = partial(_run_kernel, cpu_forward, partial(choice.forward, operation))
    backward_kernel = partial(_run_kernel, cpu_backward, partial(choice.backward, operation))
    forward_op = _define(name, gpu.forward, kernel, fakes[0])
    backward_op = _define(f"{name}_backward", gpu.backward, backward_kernel, fakes[1])

    def run(backend: str, inputs: tuple[Any, ...]) -> Any:
        # Below view tracking too, or a result that a kernel reshaped could not be changed in place.
        with below_autograd():
            return forward_op(backend, *inputs)

    def forward(ctx: Any, backend: str, inputs: tuple[Any, ...], *flat_inputs: Any) -> Any:
        output = run(backend, inputs)
        ctx.backend = backend
        save(ctx, output, *flat_inputs)
        return output

    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name}'s kernels have no second derivative; for create_graph=True, run the "
                'forward pass under uavkernels.backend("reference")'
            )
        return None, None, *differentiate(partial(backward_op, ctx.backend), ctx, grad)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def track(backend: str, *inputs: Any) -> Any:
        # Forward-mode autograd is sent to the Function too, which refuses it. `run` would drop
        # the tangents silently.
        if is_forward_mode() or (torch.is_grad_enabled() and any_requires_grad(*inputs)):
            if is_in_torch_func():  # `vmap` alone has already unwrapped its tensors.
                raise RuntimeError(
                    f"{name}'s kernels work under vmap, but torch.func's grad, vjp and jvp cannot "
                    'differentiate them; run those under uavkernels.backend("reference")'
                )
            flat_inputs = (*inputs[:-1], *inputs[-1]) if ends_in_tensor_list else inputs
            return function.apply(backend, inputs, *flat_inputs)
        return run(backend, inputs)

    def call(backend: str, *inputs: Any) -> Any:
        if _needs_the_dispatcher(inputs):
            return forward_op(backend, *inputs)
        if torch.is_grad_enabled() and any_requires_grad(*inputs):
            return track(backend, *inputs)
        with below_autograd():
            return kernel(backend, *inputs)

    _library.impl(name, track, "Autograd")
    return call
