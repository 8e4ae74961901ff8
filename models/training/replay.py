"""Training by CUDA graphs. Launching a step's kernels one by one takes longer than running them.

The network's two passes are recorded. The matching between them runs on the host, and the losses
change their shapes with the objects, so those run as usual.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uavkernels.models.deploy.capturing import capture, warn_of_no_graphs
from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.base import DetectionModel, TrainingOutput, prepare_batch
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.hsf_detr import HSFDETR
from uavkernels.models.networks.losses.criterion import Losses
from uavkernels.models.networks.structures import Target
from uavkernels.ops import gpu_batch_norm
from uavkernels.ops.dispatch import requested
from uavkernels.ops.torch_internals import (
    clone_each,
    copy_each,
    has_forward_hooks,
    has_global_forward_hooks,
    tree_flatten,
    tree_leaves,
)


def can_replay(model: DetectionModel) -> bool:
    """Return whether a model is on a GPU and does the same at each step, as a supernet does not."""
    is_watched = has_global_forward_hooks() or any(map(has_forward_hooks, model.modules()))
    is_fixed = type(model) in (HSFDETR, AutoUAVFormer) and not is_watched
    return is_fixed and next(model.parameters()).is_cuda


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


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
        self.inputs = _tensors(inputs)
        with capture(stream, pool) as self.forward:
            leaves, self._structure = tree_flatten(function(*inputs))
        torch.clear_autocast_cache()  # Its copies of the weights belong to the graph.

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
        copy_each(self.inputs, _tensors(inputs))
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


class ReplayedLosses:
    """Gives a model's losses, as the model does. Each call's backward pass must precede the next.

    The first batch of a shape runs as usual, which checks and tunes the kernels. The second is
    recorded. If that fails, there is one warning and all batches run as usual.
    """

    def __init__(self, model: DetectionModel) -> None:
        self._model = model
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._may_record = True
        self._stream: torch.cuda.Stream | None = None  # Recordings share memory only on one stream.

    def __call__(self, images: Tensor, targets: Sequence[Target]) -> Losses:
        padded, objects = prepare_batch(images, targets)
        with torch.cuda.device(images.device), gpu_batch_norm.enabled():
            return self._model.losses_of(partial(self._run, padded.images), padded.extent, objects)

    def release(self) -> None:
        """Give up the recordings, which hold a whole step's memory. Later calls make them anew."""
        self._recordings.clear()

    def _run(self, images: Tensor, noisy: NoisyQueries | None) -> TrainingOutput:
        if noisy is None:
            return self._network_for(images, None)(images, None)
        # Their number changes with the objects, so it is rounded up to leave few shapes.
        blanks = -len(noisy.group) % (2 * self._model.config.denoising_queries)
        noisy = noisy.after_blanks(blanks)
        output = self._network_for(images, noisy)(images, noisy)
        return output._replace(decoded=output.decoded.without_first(blanks))

    def _network_for(
        self, images: Tensor, noisy: NoisyQueries | None
    ) -> Callable[..., TrainingOutput]:
        kind = images.shape, None if noisy is None else len(noisy.group), requested()
        if kind not in self._seen:
            self._seen.add(kind)
            self.release()  # A plain pass cannot use their memory, and both may not fit.
        elif kind not in self._recordings and self._may_record:
            try:
                self._recordings[kind] = self._record(images, noisy)
            except RuntimeError as error:  # Running out of memory is one too.
                self._may_record = False
                self.release()
                warn_of_no_graphs(error)
        return self._recordings.get(kind, self._model.training_output)

    def _record(self, images: Tensor, noisy: NoisyQueries | None) -> Recording:
        self._stream = self._stream or torch.cuda.Stream()
        pool = next((other.pool for other in self._recordings.values()), None)
        learned: list[Tensor] = [own for own in self._model.parameters() if own.requires_grad]
        inputs = images.clone(), noisy
        return Recording(self._model.training_output, inputs, learned, self._stream, pool)
