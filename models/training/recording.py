"""A differentiable function, recorded as one CUDA graph for each of its two passes."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uavkernels.models.deploy.capturing import capture
from uavkernels.ops.gpu.operation import tensors_of
from uavkernels.ops.torch_internals import clone_each, copy_each, tree_flatten


class Recording:
    """Holds the graphs of a function's two passes, and the tensors that they read and write.

    Args:
        function: Takes the inputs, and returns tensors in any tuples, lists and dicts.
        inputs: Tensors in such containers, which need no gradient. The recording keeps them.
        parameters: All that the function learns.
        stream: The side stream to record on.
        pool: The memory of an earlier recording, whose passes never run between this one's two.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        parameters: list[Tensor],
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        self.inputs = tensors_of(inputs)
        # Autocast's copies of the weights must be made in the graph, and used only there.
        torch.clear_autocast_cache()
        # An earlier pass's autograd graph would tie the parameters to its stream, and so spoil the
        # capture. Cycles keep one alive, such as those of the errors that Triton raises in tuning.
        gc.collect()
        try:
            with capture(stream, pool) as self.forward:
                leaves, self._structure = tree_flatten(function(*inputs))
        finally:  # A capture computes nothing, so a plain pass would find no values in them.
            torch.clear_autocast_cache()

        self._places = [i for i, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]
        tracked = [leaves[place] for place in self._places]
        self.upstream = [torch.empty_like(output) for output in tracked]
        with torch.autocast("cuda", enabled=False), capture(stream, self.pool) as self.backward:
            gradients = torch.autograd.grad(tracked, parameters, self.upstream, allow_unused=True)
            used = [(p, g) for p, g in zip(parameters, gradients, strict=True) if g is not None]
            # Else autograd would copy each of them into its parameter's layout, one by one.
            self.gradients = [_in_layout_of(parameter, gradient) for parameter, gradient in used]
        self.parameters = [parameter for parameter, _ in used]
        self.outputs = [output.detach() for output in tracked]
        self._others = [None if i in self._places else leaf for i, leaf in enumerate(leaves)]

    @property
    def pool(self) -> Any:
        return self.forward.pool()

    def __call__(self, *inputs: Any) -> Any:
        """Return what the function does. The next call of any recording overwrites the result."""
        copy_each(self.inputs, tensors_of(inputs))
        leaves = list(self._others)
        for place, output in zip(self._places, _Replay.apply(self, *self.parameters), strict=True):
            leaves[place] = output
        return self._structure.unflatten(leaves)


def _in_layout_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        recording.forward.replay()
        return tuple(output.detach() for output in recording.outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        copy_each(recording.upstream, list(upstream))
        recording.backward.replay()
        # A parameter keeps what it is given, and the next replay would overwrite the originals.
        return None, *clone_each(recording.gradients)
