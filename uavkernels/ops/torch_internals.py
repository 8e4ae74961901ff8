"""Every private PyTorch API that we use, so that a new torch release can break only this file."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

__all__ = [
    "CPU_FLASH_ATTENTION",
    "EagerDispatchMode",
    "TorchDispatchMode",
    "abandon_pool",
    "any_requires_grad",
    "autograd_inside_op",
    "below_autograd",
    "clone_each",
    "copy_each",
    "current_stream_handle",
    "flatten_together",
    "function_modes_enabled",
    "has_forward_hooks",
    "has_global_forward_hooks",
    "is_forward_mode",
    "is_in_torch_func",
    "is_transformed",
    "is_watched",
    "keep_gpu_busy",
    "lerp_each",
    "scale_each",
    "shallow_copy",
    "subtract_each",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "viewed_tensor",
]

ModuleT = TypeVar("ModuleT", bound=nn.Module)

CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode whose first op does not import the compiler, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_forward_mode() -> bool:
    """Return whether forward-mode autograd is running."""
    return forward_ad._current_level >= 0


def is_in_torch_func() -> bool:
    """Return whether a transform of `torch.func`, such as `vmap` or `grad`, is running."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Return whether `torch.func` or forward mode runs, where a tracked tensor looks untracked."""
    return is_in_torch_func() or is_forward_mode()


def is_watched() -> bool:
    """Return whether a mode, transform, tracer or profiler would see an op that is called now."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or is_transformed()
    )


def any_requires_grad(*arguments: Any) -> bool:
    """Return whether any tensor among the arguments, or in a list among them, is tracked."""
    return torch._C._any_requires_grad(*arguments)


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None if it is no view."""
    return tensor._base


def below_autograd() -> AbstractContextManager[Any]:
    """Return a context in which calls skip autograd, and its tracking of views too."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def autograd_inside_op() -> AbstractContextManager[Any]:
    """Return a context that switches autograd back on inside a registered op's kernel."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def function_modes_enabled() -> AbstractContextManager[Any]:
    """Return a context in which a `TorchFunctionMode` works, even inside a dispatch mode's call."""
    return torch._C._EnableTorchFunction()


def current_stream_handle(device: int) -> int:
    """Return a GPU's current `cudaStream_t`, without making a `Stream` object for it."""
    return torch._C._cuda_getCurrentRawStream(device)


def keep_gpu_busy(cycles: int) -> None:
    """Queue a wait on the current CUDA stream, so that Python gets ahead of the GPU."""
    torch.cuda._sleep(cycles)


def abandon_pool(device: int, pool: tuple[int, int]) -> None:
    """End a failed capture's use of a memory pool, unless torch has done so."""
    with suppress(RuntimeError):  # The first call raises it if torch has.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def flatten_together(tensors: list[Tensor]) -> Tensor:
    """Return `cat` of the flattened tensors, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def clone_each(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return a copy of each tensor, in one call."""
    return torch._foreach_mul(tensors, 1)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(targets, sources)


def lerp_each(targets: list[Tensor], ends: list[Tensor], share: float) -> None:
    """Move each target by `share` of the way to its end, in one call."""
    torch._foreach_lerp_(targets, ends, share)


def scale_each(targets: list[Tensor], factors: list[float]) -> None:
    """Multiply each target by its factor, in one call."""
    torch._foreach_mul_(targets, factors)


def subtract_each(targets: list[Tensor], amounts: list[Tensor]) -> None:
    """Subtract from each target its amount, in one call."""
    torch._foreach_sub_(targets, amounts)


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether a hook runs before or after this module's own `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hook_tables(root: nn.Module) -> list[dict[int, Any]]:
    """Return the tables of all its modules' forward hooks, which show later hooks too."""
    return [
        table for own in root.modules() for table in (own._forward_hooks, own._forward_pre_hooks)
    ]


def has_global_forward_hooks() -> bool:
    """Return whether a hook runs before or after every module's `forward`."""
    return bool(
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )


def shallow_copy(module: ModuleT) -> ModuleT:
    """Return a copy that shares the module's children, but can drop or replace them by itself."""
    twin = copy.copy(module)
    twin._modules = module._modules.copy()
    return twin
