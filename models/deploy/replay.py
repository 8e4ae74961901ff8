"""Prediction by CUDA graph. At batch 1, most kernels take longer to launch than to run."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uavkernels.models.deploy.capturing import capture, warn_of_no_graphs
from uavkernels.models.networks.structures import Predictions
from uavkernels.ops.dispatch import requested
from uavkernels.ops.torch_internals import has_forward_hooks, has_global_forward_hooks

MOST_SHAPES = 32  # Each recording keeps its input on the GPU, so further shapes run as usual.
MOST_DRIFT = 1e-3  # A replay runs the same kernels, so it should not differ at all.


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    images: Tensor
    predictions: Predictions

    def replay(self, images: Tensor) -> Predictions:
        self.images.copy_(images)
        self.graph.replay()
        return Predictions(*(tensor.clone() for tensor in self.predictions))


class Replayed:
    """A network whose first call with a shape runs as usual, which checks and tunes the kernels.

    The second does too, and is recorded. If the recording gives the same result, all later calls
    replay it. If not, there is one warning and all calls run as usual. It tracks no gradients.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._lock = threading.Lock()
        self._may_record = not any(map(has_forward_hooks, network.modules()))
        self._stream: torch.cuda.Stream | None = None  # Recordings share memory only on one stream.
        self._last_replay: torch.cuda.Event | None = None

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Replayed, (self.network,)  # A copy makes its own recordings.

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, images: Tensor) -> Predictions:
        # A replay calls no hooks, and autocast frees copies of weights that it would go on reading.
        if not images.is_cuda or has_global_forward_hooks() or torch.is_autocast_enabled("cuda"):
            return self.network(images)
        kind = images.shape, images.dtype, requested()
        with self._lock, torch.cuda.device(images.device):
            if kind in self._recordings:
                return self._replay(self._recordings[kind], images)
            predictions = self.network(images)
            if kind in self._seen and self._may_record and len(self._recordings) < MOST_SHAPES:
                self._try_to_record(kind, images, predictions)
            self._seen.add(kind)
            return predictions

    def _replay(self, recording: _Recording, images: Tensor) -> Predictions:
        # All recordings share their memory, and the last caller may have been on another stream.
        stream = torch.cuda.current_stream()
        if self._last_replay is not None:
            stream.wait_event(self._last_replay)
        predictions = recording.replay(images)
        self._last_replay = stream.record_event()
        return predictions

    def _try_to_record(self, kind: Hashable, images: Tensor, expected: Predictions) -> None:
        try:
            # On other pixels than the check's, which shows anything that a recording holds fixed.
            recording = self._record(1 - images)
            found = self._replay(recording, images)
        except RuntimeError as error:  # Running out of memory is one too.
            return self._give_up(error)
        for ours, wanted in zip(found, expected, strict=True):
            if not torch.allclose(ours, wanted, MOST_DRIFT, MOST_DRIFT, equal_nan=True):
                return self._give_up("a replay gave other results than a plain call")
        self._recordings[kind] = recording

    def _give_up(self, reason: object) -> None:
        self._may_record = False
        # Torch frees cuBLAS's workspace with the failed graph, and the earlier ones use it too.
        self._recordings.clear()
        warn_of_no_graphs(reason)

    def _record(self, images: Tensor) -> _Recording:
        pool = next((other.graph.pool() for other in self._recordings.values()), None)
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Libraries set themselves up for each thread and stream, which a capture forbids.
            self.network(images)
        with capture(stream, pool) as graph:
            return _Recording(graph, images, self.network(images))
