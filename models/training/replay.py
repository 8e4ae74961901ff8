"""Training by CUDA graphs. Launching a step's kernels one by one takes longer than running them.

The network's two passes are recorded. The matching between them runs on the host, and the losses
change their shapes with the objects, so those run as usual.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from uavkernels.models.deploy.capturing import warn_of_no_graphs
from uavkernels.models.networks.autouavformer import AutoUAVFormer
from uavkernels.models.networks.base import DetectionModel, TrainingOutput, prepare_batch
from uavkernels.models.networks.decoders.denoising import NoisyQueries
from uavkernels.models.networks.hsf_detr import HSFDETR
from uavkernels.models.networks.losses.criterion import Losses
from uavkernels.models.networks.structures import Target
from uavkernels.models.training.recording import Recording
from uavkernels.ops import gpu_batch_norm
from uavkernels.ops.dispatch import requested
from uavkernels.ops.gpu.operation import tensors_of
from uavkernels.ops.torch_internals import copy_each, has_forward_hooks, has_global_forward_hooks

# Of the gradient's norm. The kernels are the same, but the order of their atomic sums is not.
MOST_DRIFT = 0.05

Network = Callable[[Tensor, NoisyQueries | None], TrainingOutput]


def can_replay(model: DetectionModel) -> bool:
    """Return whether a model is on a GPU and does the same at each step, as a supernet does not."""
    is_watched = has_global_forward_hooks() or any(map(has_forward_hooks, model.modules()))
    is_fixed = type(model) in (HSFDETR, AutoUAVFormer) and not is_watched
    return is_fixed and next(model.parameters()).is_cuda


class ReplayedLosses:
    """Gives a model's losses, as the model does. Each call's backward pass must precede the next.

    The first batch of a shape runs as usual, which checks and tunes the kernels. The second is
    recorded. If that fails, or the first recording gives other gradients than a plain pass, there
    is one warning and all batches run as usual.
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
        if self._recordings:
            torch.cuda.synchronize(next(self._model.parameters()).device)  # One may be running.
            self._recordings.clear()
            # Nothing else can use a graph's memory, and torch keeps it until the GPU is full.
            torch.cuda.empty_cache()

    def _run(self, images: Tensor, noisy: NoisyQueries | None) -> TrainingOutput:
        if noisy is None:
            return self._network_for(images, None)(images, None)
        # Their number changes with the objects, so it is rounded up to leave few shapes.
        blanks = -len(noisy.group) % (2 * self._model.config.denoising_queries)
        noisy = noisy.after_blanks(blanks)
        output = self._network_for(images, noisy)(images, noisy)
        return output._replace(decoded=output.decoded.without_first(blanks))

    def _network_for(self, images: Tensor, noisy: NoisyQueries | None) -> Network:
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
        network, expected = self._model.training_output, None
        if self._stream is None:  # The first recording is checked, while the memory is still free.
            self._stream, expected = torch.cuda.Stream(), self._gradient(network, images, noisy)
        pool = next((other.pool for other in self._recordings.values()), None)
        # On other pixels than the check's, which shows anything that a recording holds fixed.
        recording = Recording(network, (1 - images, noisy), self._learned(), self._stream, pool)
        if expected is not None and expected.isfinite().all():
            drift = (self._gradient(recording, images, noisy) - expected).norm()
            if not drift <= MOST_DRIFT * expected.norm():
                raise RuntimeError("a replay gave other gradients than a plain pass")
        return recording

    def _learned(self) -> list[Tensor]:
        return [own for own in self._model.parameters() if own.requires_grad]

    def _gradient(self, network: Network, images: Tensor, noisy: NoisyQueries | None) -> Tensor:
        """Return a made-up loss's gradient as one vector, and leave no trace in the training."""
        buffers = list(self._model.buffers())
        kept = [own.clone() for own in buffers]
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            outputs = tensors_of(network(images, noisy))
        with torch.autocast("cuda", enabled=False):
            loss = torch.stack([own.float().square().mean() for own in outputs]).sum()
            gradients = torch.autograd.grad(loss, self._learned(), materialize_grads=True)
        copy_each(buffers, kept)
        return torch.cat([own.flatten() for own in gradients])
