"""Prediction by CUDA graph. At batch 1, most kernels take longer to launch than to run."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uavkernels.models.networks.structures import Predictions
from uavkernels.ops.dispatch import requested
from uavkernels.ops.torch_internals import has_forward_hooks

# Starting a capture waits for the whole GPU, which would spoil one on another thread.
_capturing = threading.Lock()
MOST_SHAPES = 32  # Each recording keeps its input on the GPU, so further shapes run as usual.


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    images: Tensor
    predictions: Predictions


class Replayed:
    """A network whose first call with a shape runs as usual, which checks and tunes the kernels.

    The second is recorded, and it and all later ones are replays. It tracks no gradients.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._recordings: dict[object, _Recording | None] = {}
        self._lock = threading.Lock()
        self._has_hooks = any(map(has_forward_hooks, network.modules()))

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Replayed, (self.network,)  # A copy makes its own recordings.

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, images: Tensor) -> Predictions:
        # A replay calls no hooks, and autocast frees copies of weights that it would go on reading.
        if not images.is_cuda or self._has_hooks or torch.is_autocast_enabled("cuda"):
            return self.network(images)
        kind = images.shape, images.dtype, requested()
        with self._lock, torch.cuda.device(images.device):
            if kind not in self._recordings:
                predictions = self.network(images)
                if len(self._recordings) < MOST_SHAPES:
                    self._recordings[kind] = None
                return predictions
            recording = self._recordings[kind] = self._recordings[kind] or self._record(images)
            recording.images.copy_(images)
            recording.graph.replay()
            predictions = Predictions(*(tensor.clone() for tensor in recording.predictions))
            # The next caller may be on another stream, and all recordings share their memory.
            torch.cuda.current_stream().synchronize()
            return predictions

    def _record(self, images: Tensor) -> _Recording:
        pool = next((other.graph.pool() for other in self._recordings.values() if other), None)
        graph, images, stream = torch.cuda.CUDAGraph(), images.clone(), torch.cuda.Stream()
        # Libraries set themselves up for each thread and stream, which a capture does not allow.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.network(images)
        with _capturing, torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return _Recording(graph, images, self.network(images))
