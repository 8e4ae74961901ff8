"""Runs a fused network in PyTorch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uavkernels.models.deploy.devices import choose_dtype
from uavkernels.models.deploy.replay import Replayed
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.structures import Predictions
from uavkernels.models.networks.transfers import download, start_download, upload
from uavkernels.runtime.card import ModelCard
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions

# A batch may take this share of a GPU's memory, at about so many bytes for each of its pixels.
MEMORY_SHARE, BYTES_PER_PIXEL = 1 / 4, 1024
MOST_GPU_PIXELS = 2**24  # These keep any GPU busy, and more would only make frames wait.


def _upload(batches: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    # Torch takes neither a read-only array nor one that is read backwards.
    return upload([np.require(pixels, requirements=["C", "W"]) for pixels in batches], device)


def _tensors(predictions: Sequence[Predictions]) -> list[Tensor]:
    return [tensor.float() for each in predictions for tensor in each]


def _outputs(arrays: Sequence[np.ndarray]) -> list[Outputs]:
    return list(map(Outputs, arrays[::2], arrays[1::2]))


def _download(predictions: Sequence[Predictions]) -> list[Outputs]:
    return _outputs(download(_tensors(predictions)))


def _as_images(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 255


def to_inputs(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Turn uint8 pixels (B, H, W, 3) into a network's float32 inputs (B, 3, H, W) in [0, 1]."""
    return _as_images(_upload([pixels], device)[0])


def to_outputs(predictions: Predictions) -> Outputs:
    """Turn a network's tensors into float32 arrays."""
    return _download([predictions])[0]


def gpu_pixels_for(device: torch.device) -> int | None:
    """Return how many pixels a batch has on a GPU, or None for any other device.

    It goes by the whole memory and not by what is free, so that every run makes the same batches.
    """
    if device.type != "cuda":
        return None
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(int(MEMORY_SHARE * memory / BYTES_PER_PIXEL), MOST_GPU_PIXELS)


class TorchRunner(Runner):
    """Runs a fused network on the device where it lies. It never changes that network."""

    def __init__(self, fused: DetectionModel, card: ModelCard, options: RunnerOptions) -> None:
        self.card = card
        weight = next(fused.parameters())
        self._device, self.gpu_pixels = weight.device, gpu_pixels_for(weight.device)
        self._dtype = choose_dtype(options.precision) if options.precision else weight.dtype
        if self._dtype != weight.dtype:
            fused = copy.deepcopy(fused).to(self._dtype)
        network: Any = torch.compile(fused, dynamic=False) if options.compile else fused
        self._network = Replayed(network) if options.cuda_graph and weight.is_cuda else network

    def run(self, pixels: np.ndarray) -> Outputs:
        return self._run_together([pixels])[0]

    def run_all(self, batches: Sequence[np.ndarray]) -> list[Outputs]:
        return super().run_all(batches) if self.gpu_pixels is None else self._run_together(batches)

    def start(self, batches: Sequence[Sequence[np.ndarray]]) -> Callable[[], list[Outputs]]:
        if self._device.type != "cuda":
            return super().start(batches)
        wait = start_download(_tensors(self._predict(upload(batches, self._device))))
        return lambda: _outputs(wait())

    def _run_together(self, batches: Sequence[np.ndarray]) -> list[Outputs]:
        return _download(self._predict(_upload(batches, self._device)))

    @torch.no_grad()
    def _predict(self, batches: Sequence[Tensor]) -> list[Predictions]:
        return [self._network(_as_images(pixels).to(self._dtype)) for pixels in batches]
