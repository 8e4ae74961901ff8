"""Runs a fused network in PyTorch."""

import copy

import numpy as np
import torch
from torch import Tensor

from uavkernels.models.deploy.devices import choose_dtype
from uavkernels.models.deploy.replay import Replayed
from uavkernels.models.networks.base import DetectionModel
from uavkernels.models.networks.structures import Predictions
from uavkernels.runtime.card import ModelCard
from uavkernels.runtime.runner import Outputs, Runner, RunnerOptions


def to_inputs(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Turn uint8 pixels (B, H, W, 3) into a network's float32 inputs (B, 3, H, W) in [0, 1]."""
    # Torch takes neither a read-only array nor one that is read backwards.
    tensor = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
    return tensor.to(device).permute(0, 3, 1, 2).float() / 255


def to_outputs(predictions: Predictions) -> Outputs:
    """Turn a network's tensors into float32 arrays."""
    return Outputs(*(tensor.float().cpu().numpy() for tensor in predictions))


class TorchRunner(Runner):
    """Runs a fused network on the device where it lies. It never changes that network."""

    def __init__(self, fused: DetectionModel, card: ModelCard, options: RunnerOptions) -> None:
        self.card = card
        weight = next(fused.parameters())
        self._device = weight.device
        self._dtype = choose_dtype(options.precision) if options.precision else weight.dtype
        if self._dtype != weight.dtype:
            fused = copy.deepcopy(fused).to(self._dtype)
        self._network = Replayed(fused) if options.cuda_graph else fused

    @torch.no_grad()
    def run(self, pixels: np.ndarray) -> Outputs:
        return to_outputs(self._network(to_inputs(pixels, self._device).to(self._dtype)))
